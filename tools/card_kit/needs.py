"""What a kit leaves to the machine. The launcher runs this file by its path, since importing Turnout needs NumPy."""

import importlib.metadata

from packaging.version import Version

LEAST_VERSIONS = {"torch": "2.11", "numpy": "2.0", "ml_dtypes": "0.5", "cuda-bindings": "12.9"}


def lacking() -> list[str]:
    """The requirements that this Python does not meet."""
    unmet = []
    for name, least in LEAST_VERSIONS.items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            unmet.append(f"{name}>={least}")
            continue
        if Version(version).release < Version(least).release:  # A nightly build counts as its release.
            unmet.append(f"{name}>={least} (it has {version})")
    return unmet
