"""Runs a loaded program: the scheduler picks a warp, and the interpreter runs it until it blocks."""
