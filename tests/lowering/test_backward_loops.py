"""The loops of attention's backward pass that have no hand-written peer neither grow nor spill."""

import pytest
from backward_variants import PLAIN_BACKWARD

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.kernels.attention.backward import attention_backward
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import main_loops, opcodes
from turnout.tools.bench.hooked_backward import backward_with_alibi


@pytest.mark.long
@pytest.mark.parametrize(
    ("kernel", "axes", "instructions"),
    [
        (attention_backward, {"head_dim": 192, "v_head_dim": 128}, 490),
        (attention_backward, {"head_dim": 192, "v_head_dim": 128, "dtype": tn.f16, "mask": "causal"}, 497),
        (attention_backward, {"head_dim": 64, "v_head_dim": 256}, 459),
        (attention_backward, {"head_dim": 64, "dropout": 8}, 591),
        (backward_with_alibi, {"head_dim": 64}, 560),
    ],
    ids=["192 with 128", "the same in f16", "64 with 256", "dropout", "alibi"],
)
def test_on_sm90(kernel, axes, instructions):
    choice = PLAIN_BACKWARD | axes
    compiled = lower_variant(definition_of(kernel).trace(Branch.sm90, choice), choice).compile()
    main_launch = -3  # The launches that finish dq, and dk and dv, come after it.
    loops = [opcodes(loop) for loop in main_loops(compiled.files[main_launch]["cubin"])]
    shortest = min(loop.total() for loop in loops)
    print(f"{kernel.__name__} {axes}: {shortest} instructions")
    assert shortest <= instructions + 16
    assert not any(loop["LDL"] or loop["STL"] for loop in loops)
    assert compiled.variant.launches[main_launch].notices == []
