import pytest
import torch

import turnout as tn
from turnout.gallery.transpose_fp8 import transpose_fp8

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.half, marks=pytest.mark.long)])
def test_each_block_is_scaled_to_fill_the_range(dtype, everywhere):
    """The peaks make each scale a power of two, so that no division rounds. One block is all zeros."""
    if everywhere in ("80", "86"):
        pytest.skip("this branch has no FP8")
    wanted_scales = torch.tensor([[1 / 64, 1], [1 / 8, 4], [0, 1 / 2]])
    spread = wanted_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:264, :144]
    scaled = (100 * torch.randn(264, 144)).clamp(-440, 440).to(dtype).float() * (spread > 0)
    scaled[7::128, 5::128] = -448 * (wanted_scales > 0)
    out, scales = torch.empty(264, 144, dtype=FP8), torch.empty(3, 2)
    transpose_fp8((scaled * spread).T.contiguous().to(dtype), out, scales)
    torch.testing.assert_close(scales, wanted_scales, rtol=1e-6, atol=1e-12)
    assert torch.equal(out.float(), scaled.to(FP8).float())


def test_too_few_scales_are_refused(reference):
    with pytest.raises(tn.ArgumentError, match="each block needs one scale"):
        transpose_fp8(torch.ones(144, 8, dtype=torch.half), torch.empty(8, 144, dtype=FP8), torch.empty(1, 1))
