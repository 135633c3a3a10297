"""Passes that make the overlap safe, with memory, barriers, waits and fences."""
