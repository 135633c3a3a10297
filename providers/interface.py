"""A kernel's signature and picks, in the form that the runtime reads from a manifest."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.definition import Definition
from turnout.dsl.ir.expressions import mistake
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.signature import Signature, source_of
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.runtime.manifest import Interface, Pick


def describe_interface(definition: Definition, unbound: Interface | None = None) -> Interface:
    """Traces the picks, so that a call can select its variant with no tracer at hand.

    `unbound` is that of the kernel into which hooks were bound to make this one. Its picks need no second trace,
    unless they ask for something that the hooks brought.
    """
    signature = definition.signature
    brought = _names(signature) - _names(unbound) if unbound else set()
    known: dict[str, Sequence[Any]] = {"arch": list(DEFAULT_BRANCHES)}
    known |= {name: switch.values for name, switch in signature.axes.items() if not switch.pick}
    picks = {}
    with definition.surroundings.traced():  # once, for what may be hundreds of cases
        for name, switch in signature.axes.items():
            if not switch.pick:
                continue
            if unbound and brought.isdisjoint([name, *inspect.signature(switch.pick).parameters]):
                picks[name] = unbound.picks[name]
            else:
                picks[name] = _cases(definition, switch, switch.pick, known)
            known[name] = switch.values
    return Interface(definition.name, signature.parameters, signature.axes, signature.defaults, picks)


def _names(described: Signature | Interface) -> set[str]:
    return {*described.axes, *(parameter.name for parameter in described.parameters)}


def _cases(
    definition: Definition, switch: Switch, pick: Callable[..., Any], known: Mapping[str, Sequence[Any]]
) -> list[Pick]:
    """Axes are static in a pick, as in a body, so it is traced once for each combination of those that it can see."""
    arguments = {parameter.name: parameter for parameter in definition.signature.parameters}
    asked = inspect.signature(pick).parameters
    for name, parameter in asked.items():
        if name not in arguments and name not in known and parameter.default is parameter.empty:
            raise mistake(
                source_of(pick if inspect.isfunction(pick) else definition.function),
                f"the pick of axis {switch.name} asks for {name!r}, but can take only "
                f"{spell_all([*arguments, *known])}",
            )
    dtypes = [arguments[name].dtype for name in asked if name in arguments]
    seen = [name for name in known if name in asked or any(isinstance(d, Switch) and d.name == name for d in dtypes)]
    choices = [dict(zip(seen, values)) for values in itertools.product(*(known[name] for name in seen))]
    cases = [_traced(definition, switch, axes) for axes in choices]
    if "arch" in seen:
        cases += _cases_of_other_branches(definition, switch, choices, cases)
    always = _unconditional(cases[0])
    return [always] if all(_unconditional(case) == always for case in cases) else cases


def _cases_of_other_branches(
    definition: Definition, switch: Switch, choices: list[dict[str, Any]], cases: list[Pick]
) -> list[Pick]:
    """For the branches outside the default build, where `arch.has` makes a case differ from their default branch's."""
    differing = []
    for axes, case in zip(choices, cases):
        for branch in Branch:
            if branch not in DEFAULT_BRANCHES and branch.default is axes["arch"]:
                own = _traced(definition, switch, axes | {"arch": branch})
                if _unconditional(own) != _unconditional(case):
                    differing.append(own)
    return differing


def _unconditional(case: Pick) -> Pick:
    return dataclasses.replace(case, when={})


def _traced(definition: Definition, switch: Switch, axes: Mapping[str, Any]) -> Pick:
    body, answer = definition.pick(switch, axes)
    when = {name: spell(value) for name, value in axes.items()}
    if not isinstance(answer, dict):
        host = HostProgram(body, [answer])
        return Pick(when, host.steps, host.formula(answer))
    host = HostProgram(body, answer.values())
    return Pick(when, host.steps, conditions=[(spell(value), host.formula(holds)) for value, holds in answer.items()])
