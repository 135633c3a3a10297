"""Short kernels to read and to copy, one to a file. They are examples: their names and arguments may change."""
