"""Mamba-2's scan on tensor cores. A block walks one head of one sequence, and the state never leaves its registers.

Within a chunk, y = (C @ B.T * decays) @ x is attention with no softmax. The state brings in all earlier chunks.
"""

from math import e, inf, log2
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.check_inputs import for_chunk_scan
from turnout.kernels.mamba_segments import Segments
from turnout.kernels.mamba_steps import ANY, BIAS, DTYPES, SKIP, gate, step_length

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
STEP = tn.Switch("dt_dtype", *DTYPES)
STATE = tn.Switch("state_dim", 16, 64, 128, 256, pick=lambda B: B.shape[3], fallback={16: 64, 64: 128, 128: 256})
PACKED = tn.Flag(
    "packed", pick=lambda seq_idx, cu_seqlens: tn.given(seq_idx) | tn.given(cu_seqlens), fallback={False: True}
)
DEFAULT_VARIANTS = [
    {"dtype": dtype, "dt_dtype": dtype, "packed": (False, True), "skip_dtype": kinds, "bias_dtype": kinds}
    for dtype in DTYPE.values
    for kinds in [(dtype, tn.f32, "none")]
]
Tokens = Annotated[tn.In, DTYPE, "batch", "time", "heads", "p"]
Mixer = Annotated[tn.In, DTYPE, "batch", "time", "groups", "n"]


def schedule(arch: tn.Arch, state_dim: int) -> tn.Schedule:
    """A tile is a chunk's tokens by a head's channels. Two blocks on a multiprocessor hide each other's waits."""
    size = 32 if arch == tn.sm86 and state_dim > 128 else 64
    warps, each = size // 16, size // 32
    return tn.Schedule(
        tile=(size, size),
        warps=(warps, 1),
        resident=2 if arch == tn.sm90 and state_dim <= 128 else 1,
        depth=2 if arch == tn.sm90 or state_dim <= 128 else 1,
        # Every warp holds a whole chunk's steps, so that it can sum them with no barrier.
        register_layouts={"dt": tn.Layout(((32, warps), each), ((each, 0), 1))},
    )


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_chunk_scan)
def mamba_chunk_scan(
    plan: tn.Schedule,
    x: Tokens,
    dt: Annotated[tn.In, STEP, "batch", "time", "heads", ANY],
    A: Annotated[tn.In, tn.f32, "heads", ANY],
    B: Mixer,
    C: Mixer,
    out: Annotated[tn.Out, DTYPE, "batch", "time", "heads", "p"],
    D: Annotated[tn.In, SKIP, "heads", "p", ANY] = tn.absent,
    z: Tokens = tn.absent,
    dt_bias: Annotated[tn.In, BIAS, "heads", ANY] = tn.absent,
    seq_idx: Annotated[tn.In, tn.i32, "batch", "time", ANY] = tn.absent,
    cu_seqlens: Annotated[tn.In, tn.i32, "sequences + 1", ANY] = tn.absent,
    initial: Annotated[tn.In, tn.f32, "starts", "heads", "p", "n"] = tn.absent,
    final: Annotated[tn.Out, tn.f32, "batch", "heads", "p", "n"] = tn.absent,
    ends: Annotated[tn.Out, tn.f32, "sequences", "heads", "p", "n"] = tn.absent,
    softplus: tn.boolean = False,
    least: tn.f32 = 0.0,
    most: tn.f32 = inf,
    *,
    state_dim: Annotated[int, STATE],
    packed: Annotated[bool, PACKED],
) -> None:
    """docs/mamba.md describes the arguments."""
    (size, width), (batch, time, heads, channels), groups = plan.tile, x.shape, B.shape[2]
    tn.require(B.shape[3] <= state_dim, f"the state size must be at most state_dim, {state_dim}")
    tn.require((groups > 0) & (heads % groups == 0), "the heads must be a multiple of B's and C's groups")
    segments = Segments(batch, time, seq_idx, cu_seqlens, initial.shape[0], packed)

    for part, h, item in tn.tiles(tn.cdiv(channels, width), heads, segments.items):
        rate, offset = tn.load(A[h]) * log2(e), tn.load(dt_bias[h])
        skip = tn.load(D[h].tiled(width)[part]).to(tn.f32)
        state = tn.var(tn.load(initial[item, h].tiled(width, state_dim)[part, 0]))
        for segment in segments.of(item):
            xs, zs, outs = (segment.of(tensor)[:, h].tiled(size, width) for tensor in (x, z, out))
            bs, cs = (segment.of(tensor)[:, h // (heads // groups)].tiled(size, state_dim) for tensor in (B, C))
            dts = segment.of(dt)[:, h].tiled(size)
            coming = tn.var(tn.load(dts[0]))
            for c in tn.loop(xs.shape[0]):
                tile, writes, reads = tn.load(xs[c, part]), tn.load(bs[c, 0]), tn.load(cs[c, 0])
                y = tn.var(reads @ tn.shared(state.to(x.dtype), name="state").T)
                pairs = reads @ writes.T
                step = tn.clamp(step_length(coming, offset, softplus), least, most)  # This runs under both products.
                step = tn.where(tn.indices(size)[0] < segment.length - c * size, step, 0.0)
                coming.set(tn.load(dts[c + 1]))
                within, inward, outward, kept = _decays(step, rate, segment.restarts(c, size))
                mixed = within(pairs).to(x.dtype)
                y *= inward[:, None]
                y += mixed @ tile
                written = (tile.T * outward).to(x.dtype)
                state *= kept
                state += written @ writes
                y += tile * skip
                gate(y, zs[c, part])
                tn.store(outs[c, part], y.to(out.dtype))
            if packed:
                tn.store(ends[segment.number, h].tiled(width, state_dim)[part, 0], state)
            with tn.when(segment.is_last):
                tn.store(final[segment.row, h].tiled(width, state_dim)[part, 0], state)


def _decays(step: tn.Tile, rate: tn.Tile, restarts: tn.Tile | None) -> tuple[Any, ...]:
    """How much of each token reaches later ones, of the state each token, of each token the next state, and of the
    state the next. Each is a power of two of a difference in level, which falls by `step * rate` at every token."""
    level, size = tn.cumsum(step * rate, axis=0), step.shape[0]
    last = tn.where(tn.indices(size)[0] == size - 1, level, 0.0).sum(axis=0)[0]
    inward, outward, kept = tn.exp2(level), step * tn.exp2(last - level), tn.exp2(last)
    now, then = tn.indices((size, size))
    since: Any = 0  # the first token that each token hears
    if restarts is not None:
        latest = tn.scan(tn.maximum, tn.where(restarts, tn.indices(size)[0], -1), axis=0)
        final = latest.max(axis=0)[0]
        inward, outward = tn.where(latest < 0, inward, 0.0), tn.where(tn.indices(size)[0] >= final, outward, 0.0)
        kept, since = tn.where(final < 0, kept, 0.0), tn.shared(latest, name="since")[:, None]
    level, step, inward, outward = (tn.shared(each, name="decays") for each in (level, step, inward, outward))

    def within(pairs: tn.Tile) -> Any:
        heard = (then <= now) & (restarts is None or then >= since)
        return tn.where(heard, pairs * tn.exp2(level[:, None] - level) * step, 0.0)

    return within, inward, outward, kept
