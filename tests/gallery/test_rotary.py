import pytest
import torch

from turnout.gallery.rotary import rotary

OTHERS = [pytest.param(*each, marks=pytest.mark.long) for each in ((64, torch.half), (256, torch.bfloat16))]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "dtype"), [(128, torch.bfloat16), *OTHERS])
def test_each_pair_turns_as_a_complex_number_does(head_dim, dtype, interleaved, everywhere):
    """The queries are a slice of a fused projection."""
    x = torch.randn(3, 40, head_dim, dtype=dtype)[:, :37]
    positions, angles = torch.tensor([9, 0, 4]), 7 * torch.rand(10, head_dim // 2)
    out = torch.empty_like(x)
    rotary(x, positions, torch.cat([angles.cos(), angles.sin()], dim=1), out, interleaved=interleaved)

    def as_complex(t):
        return torch.complex(*((t[..., ::2], t[..., 1::2]) if interleaved else t.chunk(2, dim=-1)))

    wanted = as_complex(x.double()) * (1j * angles[positions, None].double()).exp()
    torch.testing.assert_close(as_complex(out.double()), wanted, rtol=torch.finfo(dtype).eps, atol=1e-6)
