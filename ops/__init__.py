"""Torch functions over the shipped kernels."""
