"""A fixture under which ordinary calls run with the simulator's race detector on, as those of `turnout check` do."""

from functools import partial

import pytest

from turnout.providers.host import simulated
from turnout.sim import Simulator


@pytest.fixture
def races_are_faults(monkeypatch):
    monkeypatch.setattr("turnout.sim.Simulator", partial(Simulator, seed=0))
    simulated.cache_clear()
    yield
    simulated.cache_clear()
