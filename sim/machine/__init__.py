"""The state of a simulated card: its memories, registers and barriers, and the work that it has in flight."""
