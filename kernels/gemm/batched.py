"""Many matrix multiplications of one shape, in one launch."""

from typing import Annotated

import turnout as tn
from turnout.kernels.gemm.matmul import A_MAJOR, B_MAJOR, DTYPE, Product
from turnout.kernels.gemm.schedules import schedule
from turnout.kernels.gemm.sizes import BATCHED_SIZE

BATCH_DIMENSIONS = 3  # With a matrix's two, that makes the five that TMA can address.
DEFAULT_VARIANTS = [{"size": "large"}, {"size": "medium", "arch": "sm90"}]


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def batched_gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, DTYPE, "outer", "middle", "inner", "m", "k", A_MAJOR],
    b: Annotated[tn.In, DTYPE, "outer", "middle", "inner", "n", "k", B_MAJOR],
    c: Annotated[tn.Out, DTYPE, "outer", "middle", "inner", "m", "n"],
    multiprocessors: int = 0,
    *,
    size: Annotated[str, BATCHED_SIZE],
) -> None:
    """c = a @ b.mT, for each item of a batch that has three dimensions. The rest is as for `gemm`.

    An operand is broadcast by a stride of 0, so nothing is copied for that.
    """
    outer, middle, inner, m, n = c.shape
    rows, columns, _ = plan.tile
    # The first coordinates count fastest, so the blocks that run together share their operands in L2.
    for i, j, z, y, x in tn.tiles(tn.cdiv(m, rows), tn.cdiv(n, columns), inner, middle, outer):
        product = Product(plan, a[x, y, z], b[x, y, z])
        acc = product.summed(i, j, 0, product.steps)
        tn.store(c[x, y, z].tiled(rows, columns)[i, j], acc.to(c.dtype))
