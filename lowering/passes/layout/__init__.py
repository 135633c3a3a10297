"""Passes that decide where each tile lies, and in what layout."""
