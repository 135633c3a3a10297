import pytest
import torch

from turnout.gallery.stream_k import BM, BN, stream_k

M, N, K = BM + 3, BN + 8, 136  # four tiles, of three steps on most cards


def working_memory(workers):
    return torch.full((workers, BM, BN), torch.nan), torch.zeros(workers, dtype=torch.int32)


# With 3, a worker finishes one tile and starts the next. With 14, three share each tile and two have nothing to do.
@pytest.mark.parametrize("workers", [3, *(pytest.param(count, marks=pytest.mark.long) for count in (1, 2, 5, 14))])
def test_any_number_of_workers_gives_the_product_and_clears_the_flags(everywhere, workers):
    a, b = (torch.randint(-3, 4, (rows, K)).bfloat16() for rows in (M, N))
    c, (parts, flags) = torch.empty(M, N, dtype=torch.bfloat16), working_memory(workers)
    stream_k(a, b, c, parts, flags)
    assert torch.equal(c, (a.double() @ b.double().T).bfloat16())
    assert not flags.any()


def test_a_second_call_with_the_same_memory_gives_the_same_bits(everywhere):
    """Three workers share the one tile, and the simulator shuffles the warps of a second launch."""
    a, b = torch.randn(2, 8, K).bfloat16()
    (first, second), memory = torch.empty(2, 8, 8, dtype=torch.bfloat16), working_memory(3)
    stream_k(a, b, first, *memory)
    stream_k(a, b, second, *memory)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, a @ b.T)


def test_an_empty_sum_is_zero(reference):
    a, c = torch.empty(8, 0, dtype=torch.bfloat16), torch.ones(8, 8, dtype=torch.bfloat16)
    stream_k(a, a, c, *working_memory(3))
    assert not c.any()
