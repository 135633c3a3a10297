"""Runs the CuTe compiler on emitted source, caches its output, and makes manifest entries of it."""
