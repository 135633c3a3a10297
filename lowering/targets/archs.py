"""What each architecture offers. Passes ask this table, never the architecture's name."""

from dataclasses import dataclass

from turnout.dsl.arch import Branch

WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024
REGISTER_FILE = 65536
MAX_REGISTERS = 255
RESERVED_BYTES = 1024  # of shared memory, for each resident block
VECTOR_BYTES = 16  # the widest access of one thread


@dataclass(frozen=True)
class Target:
    arch: Branch
    gpu_arch: str  # as the CuTe compiler spells it
    shared_bytes: int  # the most that one block may use
    resident_threads: int  # on one multiprocessor
    warpgroups: bool  # wgmma, TMA, stmatrix and clusters
    tensor_operations: int  # a multiprocessor's peak in a cycle, at 16 bits with f32 sums; on sm86, a GeForce's


TARGETS = {
    Branch.sm80: Target(Branch.sm80, "sm_80", 166_912, 2048, warpgroups=False, tensor_operations=2048),
    Branch.sm86: Target(Branch.sm86, "sm_86", 101_376, 1536, warpgroups=False, tensor_operations=512),
    Branch.sm90: Target(Branch.sm90, "sm_90a", 232_448, 2048, warpgroups=True, tensor_operations=4096),
}
