"""Manifests and PTX that were changed at random: nothing but Turnout's own errors comes out.

FUZZ_ROUNDS multiplies the number of tries.
"""

import contextlib
import copy
import dataclasses
import json
import os
import random
import re
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from bundles.building import command

import turnout as tn
from turnout.runtime.bundle import Bundle, checksum
from turnout.runtime.launcher import Loaded
from turnout.sim import Simulator

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
ODD = [None, True, -1, 0, 3, 2**31, 10**30, 0.5, "", "a", "../a", "f32", [], [[]], {}, {"axis": "x"}, ["add", "i32", 1]]


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(Path(__file__).parent / "data" / "format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_the_manifest_reader(folder):
    original, chance, opened = json.loads((folder / "manifest.json").read_text()), random.Random(0), 0
    a, c = np.ones((8, 40), np.float16), np.zeros((8, 8), np.float16)
    for _ in range(600 * ROUNDS):
        manifest = copy.deepcopy(original)
        everywhere = list(places(manifest["kernels"]))
        (node, key), (other, its_key) = chance.sample(everywhere, 2)
        if chance.random() < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(other[its_key] if chance.random() < 0.3 else chance.choice(ODD))
        (folder / "manifest.json").write_text(json.dumps(manifest | {"sha256": checksum(manifest)}))
        with contextlib.suppress(tn.Error), mock.patch.object(Simulator, "load"):
            kernels = tn.open_bundle(folder)
            opened += 1
            if opened % 4 == 0:
                command("inspect {}", folder)
            for kernel in kernels.values():
                kernel(a, a, c)
    assert opened > 100


def test_the_ptx_parser(folder):
    bundle, chance, loaded = Bundle(folder), random.Random(0), 0
    variants = bundle.kernels["product"].variants
    codes = [Loaded(bundle.load(variant), Simulator(), cubin_fits=False).codes[0] for variant in variants]
    odd = [
        "",
        "{",
        "}",
        ";",
        ",",
        "[",
        "]",
        "|",
        "!",
        "@",
        "-",
        "0",
        "99999999999999999999",
        "0x",
        "1e9",
        "\0",
        "\u0663",
        "_",
    ]
    for _ in range(120 * ROUNDS):
        code = chance.choice(codes)
        lines = code.ptx.splitlines()
        line = chance.randrange(40 if chance.random() < 0.3 else len(lines))
        tokens = re.findall(r"\w+|\W", lines[line]) or [""]
        donors = re.findall(r"[\w%]+", chance.choice(lines)) or odd
        tokens[chance.randrange(len(tokens))] = chance.choice(chance.choice([odd, donors]))
        lines[line] = "".join(tokens)
        with contextlib.suppress(tn.Error):
            Simulator().load(dataclasses.replace(code, ptx="\n".join(lines)))
            loaded += 1
    assert 10 < loaded < 100 * ROUNDS
