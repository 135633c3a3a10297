import pytest
import torch
from on_card.inputs import DEVICE
from problems.mamba import (
    Maker,
    check_chunk_scan,
    check_chunk_scan_gradients,
    check_selective_scan,
    check_selective_scan_gradients,
    check_update,
)

from turnout import ops

pytestmark = pytest.mark.gpu
make = Maker(device=DEVICE)


@pytest.mark.parametrize("n", [64, 128, 256])
def test_the_chunk_scan_gives_the_same_right_bits_every_time(n, size):
    batch, time, heads = size((6, 700, 48), (1, 70, 2))
    inputs = make.chunk_scan(batch, time, heads, 64, 2, n, gated=True)
    inputs["initial_states"] = make.randn(batch, heads, 64, n)
    first = check_chunk_scan(inputs)[0]
    assert all(torch.equal(first, ops.mamba_chunk_scan_combined(**inputs, chunk_size=64)) for _ in range(size(10, 1)))


@pytest.mark.parametrize("n", [64, 128, 256])
def test_packed_sequences_with_states_of_their_own(n, size):
    lengths, heads = size(([5, 70, 0, 300, 64, 1, 200], 48), ([5, 70], 1))
    inputs = make.chunk_scan(1, sum(lengths), heads, 64, 1, n) | make.packed(lengths)
    check_chunk_scan(inputs | {"initial_states": make.randn(len(lengths), heads, 64, n)})


@pytest.mark.parametrize("time", [520, 1027])
def test_the_selective_scan(time, size):
    check_selective_scan(make.selective_scan(*size((3, 770), (1, 5)), time, size(16, 2)))


@pytest.mark.parametrize(("n", "state_dtype"), [(128, torch.float32), (16, None)], ids=str)
def test_the_state_update(n, state_dtype, size):
    check_update(make.update(size(33, 1), 8, 64, 2, n, state_dtype))


@pytest.mark.parametrize(("n", "lengths"), [(128, None), (64, [5, 70, 0, 300, 64]), (256, None)], ids=str)
def test_the_chunk_scan_s_gradients_are_the_same_right_bits_every_time(n, lengths, size):
    batch, time, heads = size((3, 300, 24), (1, 70, 2))
    if lengths:
        lengths = size(lengths, lengths[:2])
        batch, time = 1, sum(lengths)
    inputs = make.chunk_scan(batch, time, heads, 64, 2, n, gated=bool(lengths)) | (
        make.packed(lengths) if lengths else {}
    )
    runs = []
    for _ in range(size(3, 1)):
        torch.manual_seed(0)
        runs.append(check_chunk_scan_gradients(inputs))
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)


def test_the_selective_scan_s_gradients(size):
    check_selective_scan_gradients(make.selective_scan(*size((3, 770), (1, 5)), 520, size(16, 2)))
