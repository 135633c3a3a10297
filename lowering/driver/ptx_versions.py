"""Marks PTX with the lowest version that its text needs.

The CuTe compiler writes 8.8 on everything. A driver refuses PTX of a version newer than its own, even if it knows
every instruction there, so cards that must compile the PTX would need a driver for CUDA 12.9.
"""

import re

# Every driver that Turnout runs on, from CUDA 12.0, takes this. So no older feature needs a row below.
OLDEST = (7, 8)
_SMALL_PARAMETERS = 4352  # The most bytes of them that ptxas takes before 8.1.

# What the compiler can emit that came later, and the version that brought it. Each pattern starts with plain text,
# which `re` finds far faster than it tries a `\b` or a `^` at every place.
_FEATURES = {
    r"\.target sm_90a": (8, 0),
    r"\.target sm_120a": (8, 7),
    r"\.target sm_89\b[\s\S]*\bcvt\.\S*e[45]m[23]x2": (8, 1),
    r"mma\.sync\.\S*\.e[45]m[23]\b": (8, 4),
    r"atom\.\S*\.v[248]\.": (8, 1),
    r"red(?<!\wred)\.\S*\.v[248]\.": (8, 1),  # and not the end of `shared`
    r"\.b128\b": (8, 3),
    r"cp\.async\.bulk\.\S*shared::cta\.global": (8, 6),
}


def with_lowest_version(ptx: str, parameter_bytes: int) -> str:
    needed = [version for pattern, version in _FEATURES.items() if re.search(pattern, ptx)]
    if parameter_bytes > _SMALL_PARAMETERS:
        needed.append((8, 1))
    major, minor = max([OLDEST, *needed])
    return re.sub(r"^\.version \S+", f".version {major}.{minor}", ptx, count=1, flags=re.MULTILINE)
