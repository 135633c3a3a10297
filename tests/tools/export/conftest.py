import tarfile

import pytest
from checkout import ROOT


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The stored bundle of format 1, whose `product` has a pick, a requirement, tensor maps and a counter."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/runtime/data/format1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
