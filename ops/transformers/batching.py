"""Lets transformers' continuous batching, and with it `generate_batch`, take Turnout's attention.

transformers knows by name which implementations need no mask and can read pages. Ours is not among those names, so the
three functions that ask are wrapped here. They answer as before for any other implementation.
"""

import functools
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

from turnout.ops.transformers.names import IMPLEMENTATION


@functools.cache
def allow_continuous_batching() -> None:
    """Wraps them, once."""
    settings: Any = initialization
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    is_flash, check_pages = settings.is_flash_attention_requested, settings.ensure_block_table_is_available

    @functools.wraps(switch)
    def switch_unless_ours(manager: Any, model: Any, *args: Any, **keywords: Any) -> None:
        if not _is_ours(model.config):
            switch(manager, model, *args, **keywords)

    @functools.wraps(is_flash)
    def needs_no_mask(config: Any = None, *args: Any, **keywords: Any) -> Any:
        """The answer turns CUDA graphs and asynchronous batches on by default."""
        asks_for_a_version = bool(args or keywords)
        return (_is_ours(config) and not asks_for_a_version) or is_flash(config, *args, **keywords)

    @functools.wraps(check_pages)
    def keep_pages_if_ours(config: Any, *args: Any, **keywords: Any) -> None:
        """The original turns the page table off for all but FlashAttention."""
        if not (_is_ours(config) and _can_read_pages(config)):
            check_pages(config, *args, **keywords)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_ours
    settings.is_flash_attention_requested = needs_no_mask
    settings.ensure_block_table_is_available = keep_pages_if_ours


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == IMPLEMENTATION


def _can_read_pages(config: Any) -> bool:
    """transformers has no page table for sliding layers, and the kernel reads a cache only in pieces of 16 bytes."""
    if list(group_layers_by_attn_type(config)) != ["full_attention"]:
        return False
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return bool(head_size % 8 == 0)
