"""The calls that race on a problem: Turnout's branches, and the peers that several tables share."""

import contextlib
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from turnout.tools.bench.scale import Scale

NO_CPU_PATH = "it has no CPU path"


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], torch.Tensor | tuple[torch.Tensor, ...] | None]
    """Fills the problem's outputs, or returns tensors of its own in place of the first ones."""

    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered around many calls, so that it is not timed."""

    rivals: tuple[str, ...] = ()
    """The branches that are held against it."""

    target: float = 0.97
    """The share of its speed that they should reach. With 0 the ratio is only shown."""

    work: float | None = None
    """For a yardstick that does other work than the problem's: how much. Its result is not checked."""

    absent: str = ""
    """Why it cannot run here, if it cannot."""

    prepare: Callable[[], object] = lambda: None
    """What the first `run` would otherwise begin with, and later ones do not repeat, such as a forward pass."""


def on_branch(name: str, run: Callable[[], Any]) -> Contender:
    return Contender(name, run, lambda: mock.patch.dict(os.environ, TURNOUT_ARCH=name))


def torch_backends(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, dropout_p: float = 0.0
) -> list[Contender]:
    views = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    options = {"is_causal": causal, "dropout_p": dropout_p, "enable_gqa": q.shape[2] != k.shape[2]}

    def run() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*views, **options).transpose(1, 2)  # type: ignore[arg-type]

    return [
        Contender(
            "cuDNN", run, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION), absent=NO_CPU_PATH if q.is_cpu else ""
        ),
        Contender("FA2", run, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
    ]


def copy_of_memory(scale: Scale, branch: str, target: float) -> Contender:
    """The yardstick of what memory bounds: the bytes that a large copy reads and writes."""
    source, copy = scale.randn(2, scale.copied_bytes // 2)
    work = 2000.0 * scale.copied_bytes
    return Contender("copy", partial(copy.copy_, source), rivals=(branch,), target=target, work=work)


def compiled(name: str, function: Callable[..., Any], call: Callable[[Any], Any], scale: Scale) -> Contender:
    """`call` is given the function as `torch.compile` makes it."""
    torch.compiler.reset()  # It gives up on a function after eight shapes.
    lacks_compiler = scale.device == "cpu" and not shutil.which(os.environ.get("CXX", "g++"))
    absent = "its CPU path needs a C++ compiler" if lacks_compiler else ""
    return Contender(name, partial(call, torch.compile(function, dynamic=False)), absent=absent)


def of_mamba(name: str, function: str, call: Callable[[Any], Any], scale: Scale) -> Contender:
    """`call` is given a function of `mamba_ssm.ops`. A broken install of that fails this contender alone."""
    module, _, attribute = f"mamba_ssm.ops.{function}".rpartition(".")
    absent = NO_CPU_PATH if scale.device == "cpu" else ""
    if not importlib.util.find_spec("mamba_ssm"):
        absent = "mamba_ssm is not installed"
    return Contender(name, lambda: call(getattr(importlib.import_module(module), attribute)), absent=absent)
