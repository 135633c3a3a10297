"""The short causal convolution of a Mamba layer."""
