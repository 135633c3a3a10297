"""The gallery's kernels in Triton. A module is imported only when it runs, so Triton need not be installed.

Each has its kernels, and a plain function that starts them through `launch(kernel, grid, *arguments, **constants)`.
Whoever supplies `launch` chooses the warps and stages, and whether to run a kernel or only to compile it.
"""
