"""Axes for tensors that may be left out, and that have a dtype of their own when they are not."""

import turnout as tn


def optional_dtype(name: str) -> tuple[tn.Switch, object]:
    """The axis, which is "none" when its tensors are absent, and the dtype to declare them with.

    An absent tensor is never read, so any dtype will do for it.
    """
    axis = tn.Switch(name, tn.f16, tn.bf16, tn.f32, "none")
    return axis, axis.map(lambda dtype: tn.f32 if dtype == "none" else dtype)
