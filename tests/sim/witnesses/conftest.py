import pytest
import triton
from witnesses.card import Card


@pytest.fixture(scope="session")
def triton_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture
def plug_in(monkeypatch, triton_cache):
    """Makes a new card Triton's driver, for one test. Others in the same process reach Triton through torch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton_cache))

    def plug_in(capability=90, checks_races=True):
        card = Card(capability, checks_races)
        # `set_active` could not be undone: asking for the driver that it replaces fails where there is no GPU.
        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        return card

    return plug_in
