"""Which branch a card runs.

Most cards have one choice. A card whose own branch is not in the default build has two, and takes the first that a
bundle or the compiler can supply:

    capability    first     second
    8.0, 8.7      sm80
    8.6           sm86
    8.9           sm89      sm86
    9.0           sm90
    12.0          sm120     sm86, from its PTX
    other, later  sm86, from its PTX

That is only a picture of what follows from the rows in `dsl/arch.py`.
"""

import warnings
from functools import cache
from typing import NamedTuple

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch, default_branch, own_branch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import DeviceError

LATEST_DEFAULT = max(branch.value for branch in DEFAULT_BRANCHES)


class Request(NamedTuple):
    """A variant that would serve a call. A call makes one request for each branch that its card may take."""

    branch: Branch
    choice: Choice


@cache
def branches_for(seen: int, actual: int) -> tuple[Branch, ...]:
    """The branches that a call may take, best first.

    `actual` is the card's capability, and `seen` the one that dispatch goes by. They differ under TURNOUT_ARCH.
    The answer is remembered, so any warning is given once.
    """
    if min(seen, actual) < 80:
        raise DeviceError(f"Turnout needs compute capability 8.0 or later, and this is {min(seen, actual) / 10}")
    wanted = _preferred(seen)
    runnable = [branch for branch in wanted if branch.runs_on(actual)]
    if runnable != wanted:
        fault = f"TURNOUT_ARCH selects the {wanted[0]} branch, which a card of capability {actual / 10} cannot run"
        if not runnable:
            raise DeviceError(fault)
        warnings.warn(f"{fault}, so it takes the {runnable[0]} branch", stacklevel=2)
    return tuple(runnable)


def runnable_branches(capability: int, shared_limit: int) -> list[Branch]:
    """The branches that dispatch may take on a card, best first, then the other default branches that it can run."""
    if capability < 80:
        return []
    # PTX loads on a later card, but runs only if that has the shared memory which the branch's schedules count on.
    others = [
        branch
        for branch in DEFAULT_BRANCHES
        if branch.runs_on(capability) and branch.cards.shared_bytes <= shared_limit
    ]
    return list(dict.fromkeys([*_preferred(capability), *others]))


def cubin_fits(branch: Branch, capability: int) -> bool:
    """Machine code runs only within its major version. Any other card has its driver compile the PTX."""
    return branch.value // 10 == capability // 10


@cache
def warn_of_older_branch(branch: Branch, seen: int) -> None:
    """Tells, once, that a card which is newer than every default branch has had to take one of them."""
    own = own_branch(seen)
    if seen <= LATEST_DEFAULT or branch is own:
        return
    lack = f"Turnout has no branch for compute capability {seen / 10}"
    result = f"so it runs the {branch} PTX, well below this card's speed"
    if own is None:
        message = f"{lack}, {result}"
    else:
        message = (
            f"{lack} at hand for this call, {result}. For the card's own branch, build the bundle with --arch {own}, "
            "or call the kernel's source where the compiler is installed"
        )
    warnings.warn(message, stacklevel=2)


def _preferred(capability: int) -> list[Branch]:
    own, default = own_branch(capability), default_branch(capability)
    return [default] if own is None or own is default else [own, default]
