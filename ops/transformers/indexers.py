"""Gets a whole mask from a sparse model that would otherwise name only blocks of keys.

MiniMax M3's indexer chooses the blocks that each query sees. It turns them into a mask only for eager attention and
SDPA. Any other implementation gets the blocks' numbers alone, which no longer say which keys are padding.
"""

import copy
import functools
from types import SimpleNamespace
from typing import Any

from turnout.ops.transformers.models import files_of
from turnout.ops.transformers.names import IMPLEMENTATION

INDEXERS = ("MiniMaxM3VLIndexer",)


def ask_indexers_for_masks(kind: type) -> None:
    """For those in the files of this model class."""
    for names in files_of(kind):
        for name in INDEXERS:
            if name in names:
                _wrap_forward(names[name])


@functools.cache
def _wrap_forward(kind: Any) -> None:
    forward = kind.forward

    @functools.wraps(forward)
    def forward_as_if_eager(indexer: Any, /, *args: Any, **keywords: Any) -> Any:
        if indexer.config._attn_implementation == IMPLEMENTATION:
            indexer = copy.copy(indexer)  # It shares the weights. The config is the whole model's, so it must stay.
            indexer.config = SimpleNamespace(_attn_implementation="eager")
        return forward(indexer, *args, **keywords)

    kind.forward = forward_as_if_eager
