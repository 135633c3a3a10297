"""A variant's label shows the axes that are on, and still tells it from every other."""

import itertools

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.labels import full_label, label, read_label

AXES = {
    axis.name: axis
    for axis in (
        tn.Switch("stages", 0, 1),  # 0 is no off value.
        tn.Switch("mask", "none", "off", "causal"),  # Only the first is.
        tn.Flag("softcap"),
    )
}
CHOICES = [dict(zip(AXES, values)) for values in itertools.product(*(axis.values for axis in AXES.values()))]


def test_only_the_axes_that_are_on_are_shown():
    assert label(Branch.sm89, {"stages": 0, "mask": "none", "softcap": False}, AXES) == "sm89 stages=0"
    assert (
        label(Branch.sm90, {"stages": 1, "mask": "off", "softcap": True}, AXES) == "sm90 stages=1 mask=off softcap=true"
    )


def test_a_label_of_either_kind_names_just_its_own_variant():
    for choice in CHOICES:
        assert read_label(label(Branch.sm80, choice, AXES), AXES) == (Branch.sm80, choice)
        assert read_label(full_label(Branch.sm80, choice), AXES) == (Branch.sm80, choice)


def test_a_label_of_another_kernel_names_none():
    others = ["sm80", "sm80 stages=2", "sm80 stages=0 window=true", "sm70 stages=0", ""]
    assert [read_label(text, AXES) for text in others] == [None for _ in others]
