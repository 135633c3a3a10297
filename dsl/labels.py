"""A variant's label: its branch, then the axes that are on, as in `sm90 dtype=bf16 head_dim=128 softcap=true`.

An axis at its off value is left out. An axis has at most one off value, so no two variants of a kernel share a label.
What follows the branch is written as `--only` reads it.
"""

from collections.abc import Mapping

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.switches import Switch, spell


def axes_that_are_on(choice: Choice, axes: Mapping[str, Switch]) -> Choice:
    """The part of a choice that its label shows."""
    return {name: value for name, value in choice.items() if not _is_off(value, axes[name])}


def label(branch: Branch, choice: Choice, axes: Mapping[str, Switch]) -> str:
    return full_label(branch, axes_that_are_on(choice, axes))


def full_label(branch: Branch, choice: Choice) -> str:
    """With every axis, which is how the first release listed the variants that a kernel rules out."""
    return " ".join([branch.name, *(f"{name}={spell(value)}" for name, value in choice.items())])


def read_label(text: str, axes: Mapping[str, Switch]) -> tuple[Branch, Choice] | None:
    """The variant that a label of either kind names, or None if a kernel with these axes has no such variant."""
    branch, *words = text.split(" ")
    spelled = {name: value for name, _, value in (word.partition("=") for word in words)}
    if branch not in Branch.__members__ or not spelled.keys() <= axes.keys():
        return None
    left_out = {name: spell(axis.off) for name, axis in axes.items() if axis.off is not None}
    choice = read_choice(left_out | spelled, axes)
    return None if choice is None else (Branch[branch], choice)


def read_choice(spelled: Mapping[str, str], axes: Mapping[str, Switch]) -> Choice | None:
    """The axes' own values for those that are spelled out, or None if they do not have them all."""
    choice = {}
    for name, axis in axes.items():
        values = {spell(value): value for value in axis.values}
        if spelled.get(name) not in values:
            return None
        choice[name] = values[spelled[name]]
    return choice


def _is_off(value: object, axis: Switch) -> bool:
    """By spelling, since to Python the number 0 equals False."""
    return axis.off is not None and spell(value) == spell(axis.off)
