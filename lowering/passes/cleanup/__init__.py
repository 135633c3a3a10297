"""Passes that tidy a program and change none of its decisions."""
