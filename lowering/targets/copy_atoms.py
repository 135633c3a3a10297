"""The instructions that move tiles, one row for each. As in CuTe, such a row is called a copy atom.

Plain loads and stores have no row: every card has them, they take any layout, and they serve wherever no atom does.
"""

from dataclasses import dataclass, replace
from typing import Literal

Space = Literal["global", "shared", "registers"]
Issuer = Literal["thread", "warp", "block"]


@dataclass(frozen=True, kw_only=True)
class CopyAtom:
    instruction: str
    source: Space
    destination: Space
    issuer: Issuer
    """Whose part of a tile one instruction moves. One that moves a block's is started by a single thread."""
    element_bits: tuple[int, ...] = (8, 16, 32)
    transposes: bool = False
    spelling: str
    """CuTe's operation, or else the function of `emit/device` that issues it."""

    def __repr__(self) -> str:
        return self.instruction


CP_ASYNC = CopyAtom(
    instruction="cp.async",
    source="global",
    destination="shared",
    issuer="thread",
    spelling="copy_async",
)
TMA_LOAD = CopyAtom(
    instruction="TMA load",
    source="global",
    destination="shared",
    issuer="block",
    spelling="tma_load",
)
TMA_STORE = replace(TMA_LOAD, instruction="TMA store", source="shared", destination="global", spelling="tma_store")

# These move four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
LDMATRIX = CopyAtom(
    instruction="ldmatrix",
    source="shared",
    destination="registers",
    issuer="warp",
    spelling="warp.LdMatrix8x8x16bOp",
)
LDMATRIX_TRANS = replace(LDMATRIX, instruction="ldmatrix.trans", element_bits=(16,), transposes=True)
LDMATRIX_TRANS_BYTES = replace(LDMATRIX_TRANS, instruction="ldmatrix.trans and prmt", element_bits=(8,))
"""The hardware transposes only pairs of bytes, so this gives columns in another order: see `layouts/transposes.py`."""
LOAD_WORDS = replace(LDMATRIX_TRANS, instruction="ld.shared", element_bits=(32,), spelling="load_words")
"""It does not transpose words at all. Each lane loads its own, one at a time."""

STMATRIX = replace(
    LDMATRIX,
    instruction="stmatrix",
    source="registers",
    destination="shared",
    spelling="warp.StMatrix8x8x16bOp",
)
STMATRIX_TRANS = replace(STMATRIX, instruction="stmatrix.trans", element_bits=(16,), transposes=True)
