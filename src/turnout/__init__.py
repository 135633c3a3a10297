"""Turnout: GPU kernels written once, over static layouts and switch axes."""
