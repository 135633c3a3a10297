"""A witness is a test that runs one of Triton's kernels, and claims that its PTX holds certain forms."""

from typing import NamedTuple

import pytest


class Case(NamedTuple):
    claims: tuple[str, ...]  # as `forms_of` names them
    capability: int
    arguments: dict  # for the test

    def __str__(self):
        values = [str(value).removeprefix("torch.").replace(" ", "") for value in self.arguments.values()]
        return "-".join([f"sm{self.capability}", *values])


def case(*claims, capability=90, **arguments):
    return Case(claims, capability, arguments)


def witness(*cases):
    """Calls a test with a card and each case's arguments, then holds it to the case's claims."""

    def decorate(check_result):
        @pytest.mark.parametrize("case", cases, ids=str)
        def test(plug_in, case):
            card = plug_in(case.capability)
            for _ in range(2):  # A kernel's second launch shuffles its warps.
                check_result(card, **case.arguments)
            assert set(case.claims) <= card.forms

        test.cases = cases
        return test

    return decorate


def claims_of(module):
    """All that the witnesses of a test module claim."""
    cases = [case for name, test in vars(module).items() if name.startswith("test_") for case in _cases_of(test)]
    return {claim for case in cases for claim in case.claims}


def _cases_of(test):
    return getattr(test, "cases", ())
