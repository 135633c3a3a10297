"""Where each element of a tile lies, in registers, shared memory and tensors, and the addresses that follow."""
