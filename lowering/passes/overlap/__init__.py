"""Passes that decide what runs at the same time as what."""
