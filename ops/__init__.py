"""Torch functions over the shipped kernels. The names in `__all__` are public."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "turnout.ops needs torch; install Turnout with its [torch] extra", name="torch"
    ) from _missing

from turnout.ops import fa2
from turnout.ops.attention.combine import flash_attn_combine
from turnout.ops.attention.functions import (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from turnout.ops.attention.sdpa import scaled_dot_product_attention
from turnout.ops.conv.functions import causal_conv1d_fn, causal_conv1d_update
from turnout.ops.distributed.functions import context_parallel_attention, shard_sequence, unshard_sequence
from turnout.ops.flex.custom import custom_attention
from turnout.ops.flex.function import flex_attention
from turnout.ops.gemm import matmul
from turnout.ops.library.custom import custom_op
from turnout.ops.mamba.functions import mamba_chunk_scan_combined, selective_scan_fn, selective_state_update
from turnout.ops.mamba.layer import mamba_split_conv1d_scan_combined
from turnout.ops.rows.functions import layer_norm, rms_norm, softmax
from turnout.ops.rows.gated import rmsnorm_fn
from turnout.ops.transformers.mamba import patch_mamba_layers
from turnout.ops.transformers.registration import register_with_transformers

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "context_parallel_attention",
    "custom_attention",
    "custom_op",
    "fa2",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "get_scheduler_metadata",
    "layer_norm",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "matmul",
    "patch_mamba_layers",
    "register_with_transformers",
    "rms_norm",
    "rmsnorm_fn",
    "scaled_dot_product_attention",
    "selective_scan_fn",
    "selective_state_update",
    "shard_sequence",
    "softmax",
    "unshard_sequence",
]
