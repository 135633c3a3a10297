"""The models, from their published configurations, and the batches that they are given."""

from typing import NamedTuple


class Transformer(NamedTuple):
    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # the width of its MLP, or of each expert
    vocabulary: int
    window: int = 0  # the keys that a query sees in its local layers, if it has any
    experts: int = 0
    top: int = 0  # the experts that each token goes to
    value_size: int = 0  # a head's channels in v, if they are not as many as in q and k

    def projections(self) -> dict[str, tuple[int, int]]:
        """The n and k of each. q, k and v are one product, and so are the MLP's gate and its way up."""
        attention = {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            "out": (self.hidden, self.heads * self.head_size),
        }
        return attention if self.experts else attention | self.mlp_projections()

    def mlp_projections(self) -> dict[str, tuple[int, int]]:
        return {"up": (2 * self.mlp, self.hidden), "down": (self.hidden, self.mlp)}

    def shard(self, cards: int) -> "Transformer":
        """What one card holds under tensor parallelism."""
        shared = {field: getattr(self, field) // cards for field in ("heads", "kv_heads", "mlp", "vocabulary")}
        return self._replace(name=f"{self.name}/{cards}", **shared)


class Mamba(NamedTuple):
    name: str
    hidden: int
    heads: int
    vocabulary: int = 50288
    head_size: int = 64
    state_size: int = 128

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def convolved(self) -> int:
        """The channels of x, B and C."""
        return self.inner + 2 * self.state_size

    def projections(self) -> dict[str, tuple[int, int]]:
        """The first gives z, x, B, C and dt."""
        widths = 2 * self.inner + 2 * self.state_size + self.heads
        return {"in": (widths, self.hidden), "out": (self.hidden, self.inner)}


_LLAMA_70B = Transformer("llama3-70b", 8192, heads=64, kv_heads=8, head_size=128, mlp=28672, vocabulary=128256)

TRANSFORMERS = (
    Transformer("llama3-8b", 4096, heads=32, kv_heads=8, head_size=128, mlp=14336, vocabulary=128256),
    _LLAMA_70B,
    _LLAMA_70B.shard(8),  # It has one KV head.
    Transformer("qwen3-30b", 2048, heads=32, kv_heads=4, head_size=128, mlp=768, vocabulary=151936, experts=128, top=8),
    Transformer("gemma3-12b", 3840, heads=16, kv_heads=8, head_size=256, mlp=15360, vocabulary=262208, window=1024),
)

# These two are measured only for their attention, which has head sizes that the others lack.
_DEEPSEEK = Transformer(
    "deepseek-v3", 7168, heads=128, kv_heads=128, head_size=192, value_size=128, mlp=18432, vocabulary=129280
)
DEEPSEEKS = (_DEEPSEEK, _DEEPSEEK.shard(8))
GEMMA_4 = Transformer("gemma4", 2304, heads=8, kv_heads=4, head_size=512, mlp=9216, vocabulary=262144)  # global layers

MAMBAS = (Mamba("mamba2-130m", 768, heads=24), Mamba("mamba2-2.7b", 2560, heads=80))
MODELS: tuple[Transformer | Mamba, ...] = (*TRANSFORMERS, *MAMBAS)

TRAINING_TOKENS = 8192
PREFILL_TOKENS = (384, 1152)
DECODING_BATCHES = (1, 16, 64)

Lengths = tuple[int, ...]
"""Of the sequences of a batch."""

MIXED: Lengths = (3571, 211, 1024, 87, 1893, 640, 45, 721)  # 8,192 tokens in all
TRAINING: dict[str, Lengths] = {"1x8192": (8192,), "4x2048": (2048,) * 4, "8 mixed": MIXED}
PREFILL: dict[str, Lengths] = {"1x1152": (1152,)}
DECODING: dict[str, Lengths] = {
    "1x8192": (8192,),
    "16 mixed": (30011, *MIXED[1:], *MIXED),  # one long conversation among short ones
    "64 mixed": tuple(length * stretch for stretch in range(1, 9) for length in MIXED),
}
CACHE_ROOM = 131072  # the keys that a server keeps room for in each sequence


def shortened(lengths: Lengths, longest: int) -> Lengths:
    """For a rehearsal: the first three, in the same proportions."""
    return tuple(max(length * longest // max(lengths), 1) for length in lengths[:3])
