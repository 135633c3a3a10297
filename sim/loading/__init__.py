"""Turns parsed PTX into a program that a warp can run: it binds each instruction's operands, then batches them."""
