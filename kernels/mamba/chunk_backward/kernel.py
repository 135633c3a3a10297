"""The backward pass of Mamba-2's scan: the kernel's arguments and its launches.

The forward pass saves nothing, so this works the states out again. Only that is sequential in time, and it is light.
All the heavy work is then done for every chunk at once.

| Launch | In | Does |
|---|---|---|
| `open_gate` | `sums.py` | with a z, gives dz and the gradient of the output before the gate |
| `weigh_tokens` | `steps.py` | turns dt into steps and decays |
| `carry_states` | `states.py` | stores the state at each chunk's start, and the state's gradient at its end |
| `multiply_chunks` | `products.py` | gives dx, dB and dC. It is the main launch, so read it first. |
| `differentiate_steps` | `steps.py` | gives ddt |
| `add_up_chunks`, `add_up_shares`, `sum_skips` | `sums.py` | finish the sums that several work items had a part in |
| `fill_gaps` | | zeroes the gradients of tokens that are in no sequence |
"""

from typing import Annotated

import turnout as tn
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.check_inputs import for_chunk_scan_backward
from turnout.kernels.mamba.chunk_backward.arguments import (
    CHUNK,
    FEWEST_CHANNELS,
    Call,
    Gate,
    Given,
    Gradients,
    Inputs,
    Memory,
)
from turnout.kernels.mamba.chunk_backward.products import multiply_chunks
from turnout.kernels.mamba.chunk_backward.schedules import Plan, schedule
from turnout.kernels.mamba.chunk_backward.states import carry_states
from turnout.kernels.mamba.chunk_backward.steps import differentiate_steps, weigh_tokens
from turnout.kernels.mamba.chunk_backward.sums import add_up_chunks, add_up_shares, open_gate, sum_skips
from turnout.kernels.mamba.chunk_scan import DEFAULT_VARIANTS, PACKED, STATE_DIM, StepOptions, check_scan
from turnout.kernels.mamba.segments import Packing, Segments

GATED = tn.Flag("gated", pick=lambda z: tn.given(z))


@tn.kernel(
    schedule=schedule,
    default_variants=[each | {"gated": (False, True)} for each in DEFAULT_VARIANTS],
    check_inputs=for_chunk_scan_backward,
)
def mamba_chunk_scan_backward(
    plan: Plan,
    *,
    inputs: Inputs,
    given: Given,
    gradients: Gradients,
    memory: Memory,
    gate: Gate,
    packing: Packing,
    options: StepOptions,
    state_dim: Annotated[int, STATE_DIM],
    packed: Annotated[bool, PACKED],
    gated: Annotated[bool, GATED],
) -> None:
    """The gradients of `mamba_chunk_scan`, whose arguments these are. Every run gives the same bits.

    The working memory has `slots` for each row: one for every 64 tokens, and one for each sequence of `cu_seqlens`.
    `chunks` is `batch * slots`, and a head has one of the `parts` for every 32 channels. f16 also needs `scales`.
    If the chunks are too few to fill the card, give `dB_shares` and `dC_shares` too.
    """
    tn.require(plan.fits, "this card has too little shared memory for a state size over 128; pass it in two parts")
    batch, time, _, p = inputs.x.shape
    segments = Segments(batch, time, packing, inputs.initial.shape[0], packed)
    call = Call(
        inputs=inputs,
        given=given,
        gradients=gradients,
        memory=memory,
        options=options,
        segments=segments,
        dy=gate.dy if gated else given.dout,
        width=plan.width,
    )
    check_scan(inputs.x, inputs.B, options, state_dim)
    tn.require(
        ~tn.given(given.dends) | (given.dends.shape[0] == segments.sequences),
        "dends needs cu_seqlens, and a state for each",
    )
    tn.require(~tn.given(gradients.dinitial) | tn.given(inputs.initial), "dinitial needs initial")
    tn.require(memory.weights.shape[1] == call.slots, f"a row needs a slot for every {CHUNK} tokens, and each sequence")
    tn.require(memory.chunk_totals.shape[1] == batch * call.slots, "chunks must be batch * slots")
    tn.require(memory.flows.shape[3] * FEWEST_CHANNELS >= p, f"flows needs a part for every {FEWEST_CHANNELS} channels")
    tn.require(memory.dB_shares.shape[0] == memory.dC_shares.shape[0], "give both dB_shares and dC_shares, or neither")
    if inputs.x.dtype is tn.f16:
        tn.require(memory.scales.shape[1] == call.slots, "f16 needs scales")
    for tensor in (gate.z, gate.y, gate.dy, gate.dz):
        tn.require(tn.given(tensor) == (tn.given(inputs.x) & gated), "z, y, dy and dz go together, and need gated=True")

    if gated:
        open_gate(gate, given.dout)
    weigh_tokens(call)
    carry_states(call, plan.for_states)
    multiply_chunks(call, plan)
    differentiate_steps(call, channels=plan.tile[1])
    add_up_chunks(call)
    add_up_shares(call)
    sum_skips(call)
    if packed:
        by_token = [gradients.dx, gradients.ddt, gradients.dB, gradients.dC] + [gate.dz] * gated
        states = Sequences(gradients.dinitial.shape[0], gradients.dinitial.shape[1])
        fill_gaps([*((segments.table, each) for each in by_token), (states, gradients.dinitial)])
