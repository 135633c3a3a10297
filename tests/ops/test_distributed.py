"""Attention across two processes, on the CPU."""

import os
import subprocess
import sys
from pathlib import Path


def test_sharded_attention_and_the_ring(tmp_path):
    environment = os.environ | {"TURNOUT_BACKEND": "reference", "GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, Path(__file__).with_name("two_ranks.py"), rank, tmp_path / "meet"] for rank in "01")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=environment, **pipes) for command in commands]
    try:
        printed = [rank.communicate(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for number, (out, err) in enumerate(printed):
        assert out == f"rank {number} of 2 matches attention over the whole sequence\n", err
