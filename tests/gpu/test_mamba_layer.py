import pytest
import torch
from on_card.inputs import DEVICE
from problems.mamba_layer import check_conv, check_conv_update, check_gated_norm

pytestmark = pytest.mark.gpu


def test_the_convolution_of_packed_sequences(size):
    batch, channels, time = size((3, 1792, 2100), (1, 136, 40))
    seq_idx = (torch.rand(batch, time, device=DEVICE) < 0.1).cumsum(1, dtype=torch.int32)
    check_conv((batch, channels, time), device=DEVICE, seq_idx=seq_idx)


def test_the_convolution_with_time_last_and_states(size):
    check_conv(size((3, 770, 1027), (1, 5, 43)), major="time", device=DEVICE, stateful=True)


@pytest.mark.parametrize("ring", [False, True])
def test_the_update_of_a_long_state(ring, size):
    check_conv_update(size((33, 1792, 3), (2, 136, 3)), length=10, device=DEVICE, ring=ring)


def test_the_gated_norm_in_groups(size):
    check_gated_norm(size((4100, 4096), (3, 2048)), device=DEVICE, group_size=1024)
