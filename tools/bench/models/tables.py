"""The models' tables, and the problem of each that a quick run takes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from turnout.tools.bench.models import attention, layer, mamba, products, rows, scan_gradients, wide_heads
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import Scale


class ModelTable(NamedTuple):
    every_entry: Callable[[Scale], Iterator[Entry]]
    kernel: str  # one that it needs in the bundle
    quick: str = ""  # the title of its problem for a quick run, if it has one

    def entries(self, scale: Scale, quick: bool) -> Iterator[Entry]:
        return (entry for entry in self.every_entry(scale) if not quick or entry.title == self.quick)


MODEL_TABLES = {
    "model-gemm": ModelTable(products.gemms, "gemm", "llama3-8b out 1152x4096x4096"),
    "model-attention": ModelTable(attention.forwards, "attention", "llama3-8b 1x8192"),
    "model-backward": ModelTable(attention.backwards, "attention_backward", "llama3-70b/8 1x8192"),
    "model-decoding": ModelTable(attention.decodings, "attention", "llama3-8b 16 mixed"),
    "model-wide": ModelTable(wide_heads.forwards, "attention"),
    "model-wide-backward": ModelTable(wide_heads.backwards, "attention_backward"),
    "model-latent": ModelTable(wide_heads.decodings, "attention", "deepseek-v3/8 128x4096"),
    "model-scan": ModelTable(mamba.scans, "mamba_chunk_scan", "mamba2-130m 1x8192"),
    "model-scan-backward": ModelTable(scan_gradients.backwards, "mamba_chunk_scan_backward"),
    "model-step": ModelTable(mamba.steps, "selective_state_update"),
    "model-layer": ModelTable(layer.layers, "causal_conv1d"),
    "model-batched": ModelTable(products.batches, "batched_gemm"),
    "model-rows": ModelTable(rows.rows, "rms_norm"),
    "model-skinny": ModelTable(products.skinnies, "gemm"),
    "model-experts": ModelTable(products.mixtures, "experts"),
}
