"""The shipped kernels, in plain DSL."""
