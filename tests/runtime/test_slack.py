"""Attention's running maximum may lag only as far as its weights have room for."""

import json

import numpy as np
import pytest
from rescheduled import rescheduled

import turnout as tn
from turnout.kernels.attention import attention


def attend(kernel, powers):
    """The mean of values that are all 1. Blocks are walked last first, and the first key scores this much higher."""
    q, k = np.zeros((1, 1, 1, 64), np.float16), np.zeros((1, 256, 1, 64), np.float16)
    q[..., 0], k[0, 0, 0, 0] = 1, powers
    out = np.zeros_like(q)
    kernel(q, k, np.ones_like(k), out, np.zeros((1, 1, 1), np.float32), np.log(2))
    return set(out.flat)


def test_the_greatest_slack_is_safe(reference):
    assert attend(rescheduled(attention, slack=13.0), 12.9) == {1}


@pytest.mark.parametrize("slack", [20.0, float("inf"), float("nan")])
def test_a_schedule_may_not_have_more(slack, reference):
    with pytest.raises(tn.Error, match="slack must be from 0 to 13 for f16"):
        attend(rescheduled(attention, slack=slack), 19)


def test_nor_may_a_tuning_file(reference, tmp_path, monkeypatch):
    entry = {"kernel": "attention", "arch": "sm90", "axes": {}, "changes": {"slack": 20}}
    (tmp_path / "t.json").write_text(json.dumps({"kind": "turnout tuning", "format": 1, "entries": [entry]}))
    monkeypatch.setenv("TURNOUT_TUNING", str(tmp_path / "t.json"))
    with pytest.raises(tn.Error, match=r"t\.json gives attention .* slack must be from 0 to 13 for f16, not 20"):
        attend(attention, 19)
