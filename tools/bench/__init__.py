"""`turnout bench`: the shipped kernels beside their peers, on a card."""
