"""The PTX simulator: a device that runs compiled kernels on the CPU.

device → ptx (parse) → program (decode by `isa`, bind, batch) → scheduler → interpreter
"""

from turnout.sim.device import Simulator

__all__ = ["Simulator"]
