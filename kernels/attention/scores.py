"""How the products q @ k.T become scores: the scale, FP8's descales, the soft cap and the user's score function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, check_entries, refuse_unless
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.blocks import Block
from turnout.kernels.attention.grid import QueryTile
from turnout.kernels.attention.hooks import call_score_hook
from turnout.kernels.attention.masks import Mask
from turnout.kernels.attention.softmax import Rates, is_usable_scale

Descale = Annotated[tn.In, tn.f32, "batch", "kv_heads", ANY_STRIDES]


class Descales(tn.ArgumentGroup):
    """For FP8: what each tensor's elements must be multiplied by to give the true values. One that is absent is 1."""

    q_descale: Descale = tn.absent
    k_descale: Descale = tn.absent
    v_descale: Descale = tn.absent

    def check(self, dtype: tn.DType, batch: tn.Index) -> None:
        tables = {"q_descale": self.q_descale, "k_descale": self.k_descale, "v_descale": self.v_descale}
        refuse_unless(dtype.is_fp8, "it is for FP8, so multiply a 16-bit tensor by it yourself", **tables)
        check_entries(batch, **tables)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scoring:
    """What is done to the products before the softmax, and what is left to it.

    The softmax multiplies each score by a scale anyway, so the last factor is left to it and costs nothing:

                     `apply` gives                       the softmax's scale is
        plain        (it is not called)                  scale
        with a cap   tanh(product * scale / cap)         cap
        with a hook  hook(the whole of either above)     1
    """

    scale: tn.Tile
    cap: tn.Tile | None
    hook: Callable[..., tn.Tile] | None
    rates: Rates  # the softmax's
    v_descale: tn.Tile | float = 1

    @staticmethod
    def of(scale: tn.Tile, cap: tn.Tile | None, hook: Callable[..., tn.Tile] | None, dtype: tn.DType) -> "Scoring":
        """Called outside the launch, so that the host works out the rates once for all tiles."""
        softmax_scale: tn.Tile | float = scale
        if hook is not None:
            softmax_scale = 1.0
        elif cap is not None:
            softmax_scale = cap
        return Scoring(scale=scale, cap=cap, hook=hook, rates=Rates.of(softmax_scale, dtype))

    @property
    def changes_products(self) -> bool:
        return self.cap is not None or self.hook is not None

    def for_tile(self, tile: QueryTile, descales: Descales) -> "Scoring":
        """In FP8, each sequence and head has a scale of its own."""
        if not self.rates.dtype.is_fp8:
            return self
        q_descale = tn.load(descales.q_descale[tile.batch, tile.kv_head], fill=1.0)
        k_descale = tn.load(descales.k_descale[tile.batch, tile.kv_head], fill=1.0)
        v_descale = tn.load(descales.v_descale[tile.batch, tile.kv_head], fill=1.0)
        scale = self.scale * q_descale * k_descale
        rates = self.rates if self.changes_products else Rates.of(scale, self.rates.dtype)
        return replace(self, scale=scale, rates=rates, v_descale=v_descale)

    def is_valid(self) -> Condition:
        """The host has checked the scale, but it cannot read the descales."""
        return is_usable_scale(self.scale) if self.rates.dtype.is_fp8 else True

    def apply(self, products: tn.Tile, tile: QueryTile, mask: Mask, block: Block) -> tn.Tile:
        scores, factor = products, self.scale
        if self.cap is not None:
            scores, factor = tn.tanh(products * (self.scale / self.cap)), self.cap
        if self.hook is None:
            return scores
        return call_score_hook(self.hook, scores * factor, tile, mask, block.first_key)
