"""Axes for tensors that may be left out, and that have a dtype of their own when they are not."""

from typing import Any

import turnout as tn


def optional_dtype(name: str) -> tuple[tn.Switch, Any]:
    """The axis, which is "none" when its tensors are absent, and the dtype to declare them with."""
    axis = tn.Switch(name, tn.f16, tn.bf16, tn.f32, "none")
    return axis, axis.map(lambda dtype: tn.f32 if dtype == "none" else dtype)
