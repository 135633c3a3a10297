"""Plain DSL that several families of kernels share."""
