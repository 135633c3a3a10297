import pytest
import torch

import turnout as tn
from turnout.gallery.dropout import dropout
from turnout.tools.bench.gallery.dropout import deciding_bytes

OTHERS = [pytest.param(dtype, marks=pytest.mark.long) for dtype in (torch.half, torch.float)]


def dropped(x, p, seed):
    out = torch.full_like(x, 7)
    dropout(x, out, p, seed)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, *OTHERS])
@pytest.mark.parametrize(("p", "in_256ths"), [(0, 0), (0.1, 26), (0.5, 128)])
def test_each_element_s_byte_of_the_stream_decides(p, in_256ths, dtype, everywhere):
    x, seed = torch.randn(4096 + 811, dtype=dtype), -(2**40) - 5
    is_kept = deciding_bytes(seed, len(x), x.device) >= in_256ths
    torch.testing.assert_close(dropped(x, p, seed), (x.double() * is_kept * 256 / (256 - in_256ths)).to(dtype))


def test_a_p_of_one_drops_everything(everywhere):
    assert not dropped(torch.ones(24, dtype=torch.bfloat16), 1, 0).any()


def test_seeds_choose_independently(reference):
    first, second = (dropped(torch.ones(1 << 16), 0.25, seed) == 0 for seed in (1, 2))
    assert first.double().mean() == pytest.approx(1 / 4, abs=0.006)
    assert (first & second).double().mean() == pytest.approx(1 / 16, abs=0.004)


def test_a_p_that_is_no_probability_is_refused(reference):
    with pytest.raises(tn.ArgumentError, match="p must be from 0 to 1"):
        dropped(torch.ones(8), 1.5, 0)
