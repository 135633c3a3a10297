"""The error classes are public names of `turnout`."""

import pickle
import traceback

import pytest

import turnout as tn
from turnout.dsl import errors

CLASSES = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]


@pytest.mark.parametrize("kind", CLASSES)
def test_an_error_is_exported_printed_and_pickled_by_its_public_name(kind):
    assert issubclass(kind, tn.Error)
    assert kind.__name__ in tn.__all__
    assert traceback.format_exception_only(kind("the cause")) == [f"turnout.{kind.__name__}: the cause\n"]
    copy = pickle.loads(pickle.dumps(kind("the cause")))
    assert (type(copy), copy.args) == (kind, ("the cause",))


def test_a_user_s_subclass_keeps_its_own_module():
    class Mine(tn.KernelError):
        pass

    assert Mine.__module__ == __name__
