"""Write your own kernel: a transpose through a swizzled tile of shared memory. Run it with `python transpose.py`."""

from typing import Annotated

import numpy as np

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)

# Each row's 16-byte chunks are XORed with the row's number, so neither rows nor columns meet in one bank.
STAGED = tn.Swizzle(3, 3, 3) @ tn.Layout((64, 64), (64, 1))


@tn.kernel(schedule=tn.Schedule(tile=(64, 64), warps=(4, 1), layouts={"staged": STAGED}))
def transpose(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "m", "n"],
    y: Annotated[tn.Out, DTYPE, "n", "m"],
) -> None:
    xs, ys = x.tiled(*plan.tile), y.tiled(*plan.tile)
    for i, j in tn.tiles(*xs.shape):
        tn.store(ys[j, i], tn.shared(tn.load(xs[i, j]), name="staged").T)


def main() -> None:
    x = np.random.default_rng(0).standard_normal((200, 136)).astype(np.float16)
    y = np.empty((136, 200), np.float16)
    transpose(x, y)
    np.testing.assert_array_equal(y, x.T)
    print(f"transposed {x.shape} to {y.shape}")


if __name__ == "__main__":
    main()
