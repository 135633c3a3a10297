import pytest


@pytest.fixture(params=["reference", pytest.param("80", marks=pytest.mark.long), "90"])
def backend(request, monkeypatch):
    """These tests are of the functions more than of lowering, and sm80 is slow to simulate. `arch` still takes it."""
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)
    return request.param
