"""The tensors of the chunk scan's backward pass, and what its launches share."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.chunk_scan import DT_DTYPE, DTYPE, Mixer, StepOptions, Tokens
from turnout.kernels.mamba.segments import Segment, Segments
from turnout.kernels.mamba.steps import ANY_STRIDES, BIAS_DTYPE, SKIP_DTYPE

CHUNK = 64  # tokens
FEWEST_CHANNELS = 32  # that any schedule takes at a time
DOWN, ACROSS = 4, 2  # the warps of the main launch. Each stores its own part of the sums along rows and columns.

TOKENS = ("batch", "time", "heads", "p")
MIXER = ("batch", "time", "groups", "n")
STATE = ("heads", "p", "n")
CHUNKS = ("batch", "slots", "heads")


class Weight(IntEnum):
    """The rows of `weights`. Each has a number for every token of a chunk."""

    STEP = 0
    LOG_DECAY = 1  # the base-2 logarithm of the decay from the chunk's start up to and including the token
    FROM_START = 2  # that decay itself, or 0 if a sequence starts on the way
    TO_END = 3  # the decay from just after the token to the chunk's end, or 0 if a sequence starts on the way


class Flow(IntEnum):
    """The rows of `flows`, from which `steps.py` makes the gradients of dt and A. It explains them."""

    SENT = 0
    KEPT = 1
    INHERITED = 2
    SKIPPED = 3


class Total(IntEnum):
    """The rows of `chunk_totals`: each chunk's part of the gradients that have one number for a head."""

    A = 0
    BIAS = 1
    D = 2


class Inputs(tn.ArgumentGroup):
    """What the forward pass took."""

    x: Tokens
    dt: Annotated[tn.In, DT_DTYPE, "batch", "time", "heads", ANY_STRIDES]
    A: Annotated[tn.In, tn.f32, "heads", ANY_STRIDES]
    B: Mixer
    C: Mixer
    D: Annotated[tn.In, SKIP_DTYPE, "heads", ANY_STRIDES] = tn.absent
    D_by_channel: Annotated[tn.In, SKIP_DTYPE, "heads", "p", ANY_STRIDES] = tn.absent
    """In place of a D that is one number for each head. It is slower."""
    dt_bias: Annotated[tn.In, BIAS_DTYPE, "heads", ANY_STRIDES] = tn.absent
    initial: Annotated[tn.In, tn.f32, "starts", *STATE] = tn.absent


class Given(tn.ArgumentGroup):
    """The gradients of the forward pass's results."""

    dout: Tokens
    dfinal: Annotated[tn.In, tn.f32, "batch", *STATE] = tn.absent
    dends: Annotated[tn.In, tn.f32, "sequences", *STATE] = tn.absent


class Gradients(tn.ArgumentGroup):
    """The gradients of the inputs."""

    dx: Annotated[tn.Out, DTYPE, *TOKENS]
    ddt: Annotated[tn.Out, DT_DTYPE, "batch", "time", "heads", ANY_STRIDES]
    dA: Annotated[tn.Out, tn.f32, "heads", ANY_STRIDES]
    dB: Annotated[tn.Out, DTYPE, *MIXER]
    dC: Annotated[tn.Out, DTYPE, *MIXER]
    dD: Annotated[tn.Out, SKIP_DTYPE, "heads", ANY_STRIDES] = tn.absent
    dD_by_channel: Annotated[tn.Out, SKIP_DTYPE, "heads", "p", ANY_STRIDES] = tn.absent
    ddt_bias: Annotated[tn.Out, BIAS_DTYPE, "heads", ANY_STRIDES] = tn.absent
    dinitial: Annotated[tn.Out, tn.f32, "starts", *STATE] = tn.absent


class Gate(tn.ArgumentGroup):
    """What only a forward pass with a z needs."""

    z: Tokens = tn.absent
    y: Tokens = tn.absent
    """The output that the forward pass gives without z."""
    dy: Annotated[tn.InOut, DTYPE, *TOKENS] = tn.absent
    """Working memory."""
    dz: Annotated[tn.Out, DTYPE, *TOKENS] = tn.absent


class Memory(tn.ArgumentGroup):
    """Working memory, which need not be cleared. A row has a slot for each of its chunks."""

    weights: Annotated[tn.InOut, tn.f32, *CHUNKS, len(Weight), CHUNK]
    states: Annotated[tn.InOut, DTYPE, *CHUNKS, "p", "n"]
    """The state at each chunk's start."""
    dstates: Annotated[tn.InOut, DTYPE, *CHUNKS, "p", "n"]
    """The gradient of the state at each chunk's end."""
    flows: Annotated[tn.InOut, tn.f32, *CHUNKS, "parts", len(Flow), ACROSS, CHUNK]
    received: Annotated[tn.InOut, tn.f32, *CHUNKS, "parts", DOWN, CHUNK]
    passing: Annotated[tn.InOut, tn.f32, *CHUNKS, "p"]
    chunk_totals: Annotated[tn.InOut, tn.f32, len(Total), "chunks", "heads", ANY_STRIDES]
    scales: Annotated[tn.InOut, tn.f32, *CHUNKS, 2, "p"] = tn.absent
    """With f16, what each row of `states` and of `dstates` must be multiplied by."""
    dB_shares: Annotated[tn.InOut, tn.f32, "shares", *MIXER] = tn.absent
    """With these two, several work items share each group's heads."""
    dC_shares: Annotated[tn.InOut, tn.f32, "shares", *MIXER] = tn.absent


class Chunk(NamedTuple):
    """The tokens that a slot stands for. A segment's chunks are counted from its own start."""

    segment: Segment
    number: tn.Index
    exists: tn.Tile | bool

    def tile(self, tensor: tn.View, head: tn.Index, columns: int, part: tn.Index = 0) -> tn.View:
        """Its part of a tensor of (batch, time, heads or groups, p or n)."""
        return self.segment.tokens_of(tensor)[:, head].tiled(CHUNK, columns)[self.number, part]

    def is_a_token(self, place: tn.Tile) -> tn.Tile:
        return self.number * CHUNK + place < self.segment.length

    def restarts(self, place: tn.Tile) -> tn.Tile:
        """In a packed variant, whether the state returns to zero just before these places."""
        return self.segment.restarts(self.number * CHUNK + place)

    def sequence_ends(self) -> tn.Tile:
        """In a packed variant, for each place, the first later one at which the state returns to zero, or CHUNK."""
        (place,) = tn.indices(CHUNK)
        return tn.scan(tn.minimum, tn.where(self.restarts(place + 1), place + 1, CHUNK), axis=0, reverse=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """What the launches share."""

    inputs: Inputs
    given: Given
    gradients: Gradients
    memory: Memory
    options: StepOptions
    segments: Segments
    dy: tn.View
    """The gradient of the output before the gate."""
    width: int
    """Of the tiles that have a column for each number of a state."""

    @property
    def table(self) -> Sequences:
        segments = self.segments
        return segments.table if segments.packed else Sequences(segments.batch, segments.time)

    @property
    def slots(self) -> tn.Index:
        """In each row."""
        return self.table.slots(CHUNK)

    def first_slot(self, segment: Segment, number: tn.Index) -> tn.Index:
        """Of the segment that has this number in its row."""
        return segment.start // CHUNK + number

    def chunk(self, row: tn.Index, slot: tn.Index) -> Chunk:
        if not self.segments.packed:
            return Chunk(self.segments.whole(row, 0), slot, exists=True)
        found = self.table.locate(row, slot, CHUNK)
        segment = self.segments.whole(row, found.batch - row)
        return Chunk(segment, found.number, found.exists & (segment.length > 0))
