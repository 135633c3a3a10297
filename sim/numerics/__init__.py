"""PTX's types, and the arithmetic that NumPy does not do as a card does."""
