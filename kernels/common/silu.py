"""The activation of Mamba's convolution and of its gate, and its derivative."""

import turnout as tn


def silu(x: tn.Tile) -> tn.Tile:
    return x * tn.sigmoid(x)


def silu_slope(x: tn.Tile) -> tn.Tile:
    sigmoid = tn.sigmoid(x)
    return sigmoid + x * sigmoid * (1 - sigmoid)
