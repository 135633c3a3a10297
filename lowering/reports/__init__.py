"""What lowering and the assembler made of a kernel, for people to read."""
