"""The atoms of each branch. With the features and limits of its row in `turnout.dsl.arch`, they make a target.

Passes ask the target and its atoms, and never know a card by name.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from turnout.dsl.arch import Branch, Cards
from turnout.dsl.dtypes import DType
from turnout.lowering.targets import copy_atoms as copies
from turnout.lowering.targets import mma_atoms as mmas
from turnout.lowering.targets.copy_atoms import CopyAtom, Issuer, Space
from turnout.lowering.targets.mma_atoms import MmaAtom


@dataclass(frozen=True)
class Target:
    branch: Branch
    mma_atoms: tuple[MmaAtom, ...]
    """Of two that take one dtype, the faster comes first."""
    copy_atoms: tuple[CopyAtom, ...]
    optional: tuple[CopyAtom, ...] = ()
    """Copy atoms that a launch gives up, in this order, rather than be refused.

    They ask for more registers, more shared memory or other layouts than a schedule for an older card leaves room for.
    """

    @property
    def cards(self) -> Cards:
        return self.branch.cards

    def has(self, feature: str) -> bool:
        return self.branch.has(feature)

    def mma_atoms_for(self, dtype: DType) -> list[MmaAtom]:
        return [atom for atom in self.mma_atoms if atom.takes(dtype)]

    def copy_atom(
        self, source: Space, destination: Space, issuer: Issuer, bits: int = 16, transposes: bool = False
    ) -> CopyAtom | None:
        """The atom for such a copy of elements with so many bits, if the target has one."""
        wanted = (source, destination, issuer, transposes)
        for atom in self.copy_atoms:
            if (atom.source, atom.destination, atom.issuer, atom.transposes) == wanted and bits in atom.element_bits:
                return atom
        return None

    @property
    def tma_load(self) -> CopyAtom | None:
        return self.copy_atom("global", "shared", "block")

    @property
    def tma_store(self) -> CopyAtom | None:
        return self.copy_atom("shared", "global", "block")

    def fallbacks(self) -> Iterator["Target"]:
        """The same target without some of its optional atoms, with the fewest missing first."""
        for count in range(1, len(self.optional) + 1):
            for missing in itertools.combinations(self.optional, count):
                yield replace(self, copy_atoms=tuple(atom for atom in self.copy_atoms if atom not in missing))


_AMPERE_MMAS = (mmas.MMA_SYNC, mmas.MMA_SYNC_INT8, mmas.MMA_SYNC_TF32)
_WGMMAS = (mmas.WGMMA, mmas.WGMMA_FP8, mmas.WGMMA_INT8, mmas.WGMMA_TF32)
_BYTES = copies.LDMATRIX_TRANS_BYTES
_AMPERE_COPIES = (copies.CP_ASYNC, copies.LDMATRIX, copies.LDMATRIX_TRANS, _BYTES, copies.LOAD_WORDS)
_HOPPER_COPIES = (*_AMPERE_COPIES, copies.TMA_LOAD, copies.TMA_STORE, copies.STMATRIX, copies.STMATRIX_TRANS)

_ROWS = (
    Target(Branch.sm80, _AMPERE_MMAS, _AMPERE_COPIES, optional=(_BYTES,)),
    Target(Branch.sm86, _AMPERE_MMAS, _AMPERE_COPIES, optional=(_BYTES,)),
    Target(Branch.sm89, (*_AMPERE_MMAS, mmas.MMA_SYNC_FP8_SHORT), _AMPERE_COPIES, optional=(_BYTES,)),
    Target(Branch.sm90, (*_WGMMAS, *_AMPERE_MMAS), _HOPPER_COPIES, optional=(_BYTES,)),
    Target(
        Branch.sm120,
        (mmas.MMA_SYNC_IN_PTX, mmas.MMA_SYNC_FP8, mmas.MMA_SYNC_INT8, mmas.MMA_SYNC_TF32),
        _HOPPER_COPIES,
        optional=(copies.TMA_STORE, copies.TMA_LOAD, _BYTES),
    ),
)
TARGETS = {target.branch: target for target in _ROWS}
