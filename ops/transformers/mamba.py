"""Runs the Mamba layers of a model of transformers on Turnout's kernels.

Each model's file has functions for the convolution and the scans, which its layers call by their global names. Those
functions are not told which layer calls them. So we wrap them, and a patched layer raises a flag while it runs.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.ops.conv.functions import causal_conv1d_fn, causal_conv1d_update
from turnout.ops.mamba.functions import mamba_chunk_scan_combined, selective_scan_fn, selective_state_update
from turnout.ops.mamba.layer import mamba_split_conv1d_scan_combined
from turnout.ops.rows.gated import rmsnorm_fn

Model = TypeVar("Model", bound=torch.nn.Module)

# Our function for each name that a model's file may have. Transformers calls them as it would call `mamba_ssm`'s.
SCANS: dict[str, Callable[..., Any]] = {
    "mamba_selective_scan": selective_scan_fn,
    "mamba2_chunk_scan": mamba_chunk_scan_combined,
}
FUNCTIONS: dict[str, Callable[..., Any]] = SCANS | {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
    "mamba_selective_state_update": selective_state_update,
    "mamba2_selective_state_update": selective_state_update,
}
SHORTCUT = "mamba2_split_conv1d_scan_combined"
# These tell packed sequences apart, so a function that takes neither must not be left to mix them.
PACKING = ("seq_idx", "cu_seqlens")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_in_a_patched_layer = False
        self.may_take_the_shortcut = False


_this_thread = _ThisThread()


def patch_mamba_layers(model: Model) -> Model:
    """Has the Mamba layers of this model of transformers run on Turnout's kernels, and returns the model.

    It covers Mamba-1, Mamba-2 and the hybrids that hold either, in training and in generation. Other models are not
    affected, and nor is this one's attention. A copy of the model is patched too. A second call changes nothing.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"patch_mamba_layers: model must be a torch.nn.Module, not {type(model).__name__}")
    layers = [module for module in model.modules() if _is_mamba_layer(module)]
    if not layers:
        raise ArgumentError(f"patch_mamba_layers: {type(model).__name__} has no Mamba layer of transformers")
    for layer in layers:
        if _leave not in layer._forward_hooks.values():
            layer.register_forward_pre_hook(_Enter(type(layer), type(getattr(layer, "norm", None))), with_kwargs=True)
            layer.register_forward_hook(_leave, always_call=True)
    return model


def _file_of(kind: type) -> dict[str, Any]:
    """The global names of the file of transformers that defines this class or a base of it, if there is one."""
    for base in kind.__mro__:
        if base.__module__.startswith("transformers.models."):
            return vars(sys.modules[base.__module__])
    return {}


def _is_mamba_layer(module: torch.nn.Module) -> bool:
    has_a_scan = any(name in _file_of(type(module)) for name in SCANS)
    return has_a_scan and hasattr(module, "A_log") and hasattr(module, "conv1d")


class _Enter:
    """The hook that runs before a patched layer. Making one wraps the functions that such a layer calls."""

    def __init__(self, layer_class: type, norm_class: Any) -> None:
        self.classes = layer_class, norm_class
        names = _file_of(layer_class)
        for name in FUNCTIONS.keys() & names.keys():
            _wrap(names, name, _taking_any_keywords(FUNCTIONS[name]))
        if SHORTCUT in names:
            _wrap(names, SHORTCUT, _shortcut)
        if norm_class.__name__.endswith("RMSNormGated"):
            norm_class.forward = _switched(norm_class.forward, _gated_norm)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is unpickled in another process makes its hooks anew, and so wraps the functions there."""
        return _Enter, self.classes

    def __call__(self, layer: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        mask = arguments[2] if len(arguments) > 2 else keywords.get("attention_mask")
        _this_thread.is_in_a_patched_layer = True
        _this_thread.may_take_the_shortcut = layer.training and mask is None and _is_ordinary(layer)


def _leave(layer: torch.nn.Module, arguments: Any, output: Any) -> None:
    _this_thread.is_in_a_patched_layer = False


def _is_ordinary(layer: Any) -> bool:
    """Whether its gate comes before its norm, and its output projection is nothing but a weight and a bias."""
    projection = layer.out_proj
    has_hooks = bool(projection._forward_hooks or projection._forward_pre_hooks)
    norms_first = getattr(getattr(layer, "norm", None), "norm_before_gate", False)
    return type(projection) is torch.nn.Linear and not has_hooks and not norms_first


def _shortcut(*arguments: Any, **keywords: Any) -> Any:
    """In training, a Mamba-2 layer first offers all its work to this function, and goes step by step if it gets None.

    The offer leaves things out: the padding mask that follows the convolution, any adapter on the output projection,
    and a norm that comes before its gate. Where one of those matters, we decline.
    """
    return _whole_layer(*arguments, **keywords) if _this_thread.may_take_the_shortcut else None


def _wrap(names: dict[str, Any], name: str, ours: Callable[..., Any]) -> None:
    """Has a global function give way to ours within a patched layer."""
    if not isinstance(names[name], torch.nn.Module):
        names[name] = _switched(names[name], ours)
        return
    # The package `kernels` turns each function into a module of its own class, and pickles it by its global name.
    kind = type(names[name])
    kind.forward = _switched(kind.forward, lambda module, *arguments, **keywords: ours(*arguments, **keywords))


def _switched(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `ours` within a patched layer, and `theirs` anywhere else."""
    if getattr(theirs, "has_turnout", False):
        return theirs

    @functools.wraps(theirs)
    def function(*arguments: Any, **keywords: Any) -> Any:
        chosen = ours if _this_thread.is_in_a_patched_layer else theirs
        return chosen(*arguments, **keywords)

    function.has_turnout = True  # type: ignore[attr-defined]
    return function


def _taking_any_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """A layer passes on every keyword of the model's call, most of which are meant for attention."""
    name, parameters = function.__name__, tuple(inspect.signature(function).parameters)

    def call(*arguments: Any, **keywords: Any) -> Any:
        is_packed = any(keywords.get(each) is not None for each in PACKING)
        if is_packed and (keywords.get("seq_idx") is None or "seq_idx" not in parameters):
            raise ArgumentError(
                f"{name} would mix the packed sequences. Only Mamba-2 keeps them apart, and only by seq_idx"
            )
        return function(*arguments, **{key: value for key, value in keywords.items() if key in parameters})

    return call


def _gated_norm(norm: Any, hidden_states: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    """Falcon-H1's norm counts its groups, and may gate afterwards. The others have a group size, and gate first."""
    group_size = norm.group_size if hasattr(norm, "group_size") else norm.weight.shape[0] // norm.n_groups
    norm_before_gate = getattr(norm, "norm_before_gate", False)
    return rmsnorm_fn(hidden_states, norm.weight, None, gate, norm.variance_epsilon, group_size, norm_before_gate)


_whole_layer = _taking_any_keywords(mamba_split_conv1d_scan_combined)
