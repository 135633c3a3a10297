"""The backward pass of Mamba-2's scan. `kernel.py` describes its launches, and says which file holds each."""
