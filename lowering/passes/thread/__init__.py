"""Passes that spell out what each thread does: its addresses, its masks and its work items."""
