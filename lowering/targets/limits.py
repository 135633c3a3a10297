"""The numbers that are the same on every card."""

WARP = 32
WARPGROUP = 128
MAX_THREADS = 1024  # in one block
REGISTER_FILE = 65536  # registers of one multiprocessor
MAX_REGISTERS = 255  # of one thread
WORD_BYTES = 4  # of a register, and of a bank of shared memory
VECTOR_BYTES = 16  # the widest access of one thread
RESERVED_BYTES = 1024  # the shared memory that the hardware keeps for each resident block
