"""The PTX simulator: a device that runs compiled kernels on the CPU.

Each of these imports only those below it:

    device      what the launcher sees, with a driver's checks
    running/    picks a warp, and runs it until it blocks
    loading/    turns statements into closures over a warp
    isa/        what each instruction means
    machine/    memories, registers, barriers and warps
    races/      the race detector of `turnout check`
    ptx         the parser
    targets     what each card allows
    numerics/   types, rounding and the tensor cores' sums
"""

from turnout.sim.device import Simulator

__all__ = ["Simulator"]
