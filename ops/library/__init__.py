"""What every torch function needs: checks of tensors, and a standing as an operator of `torch.library`."""
