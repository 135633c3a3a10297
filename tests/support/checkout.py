"""Where the repository is, for tests of its manual and its examples."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
