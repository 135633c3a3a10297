"""Keeps `torch.compile` from taking a graph off its disk cache that was compiled for other operators of these names.

The cache knows an operator only by name. A graph calls the kernel anew each time, but it has built in the dtypes,
shapes and strides of the results, which arguments are written, and the backward pass.
"""

import hashlib
from functools import cache
from pathlib import Path

from turnout.runtime import settings

_ENTRY = "turnout.ops"
_descriptions: dict[str, str] = {}  # of users' operators, by name


def describe_operator(name: str, description: str) -> None:
    """`description` must change whenever anything that a graph builds in does."""
    _descriptions[name] = description


def add_to_cache_key() -> None:
    """Runs whenever torch traces one of our operators, which it does before it looks for the graph in its cache.

    The branch counts too, since a pick can read it.
    """
    from torch._inductor import config  # Only a program that compiles should pay for this import.

    state = _source_digest(), sorted(_descriptions.items()), settings.forced_capability()
    digest = hashlib.sha256(repr(state).encode()).hexdigest()
    # This is torch's table of keys for code that it cannot see into. It is hashed with the rest of the settings.
    if config.unsafe_marked_cacheable_functions.get(_ENTRY) != digest:
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, _ENTRY: digest}


@cache
def _source_digest() -> str:
    """Of `turnout.ops`, which has the shipped operators and the code that derives users' from their kernels."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
