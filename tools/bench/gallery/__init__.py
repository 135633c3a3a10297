"""The gallery's kernels as problems, one to a module. `exhibit.py` has their shape, and `triton/` their peers."""
