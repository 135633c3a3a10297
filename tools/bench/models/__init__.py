"""The calls of real models, in training, prefill and decoding. Each goes through `turnout.ops`, as a user's does."""
