"""Programmatic dependent launch: which launches ask the driver for it, and that their code is fit for it."""

import tarfile
from pathlib import Path

import pytest
import torch
from driver.calls import attend, attention_inputs, check_matmul, randn
from oracles import assert_attention

import turnout as tn
from turnout.lowering.reports.main_loops import disassembled
from turnout.runtime.bundle import Bundle

SETTING = "TURNOUT_DEPENDENT_LAUNCH"


def test_it_is_off_until_it_is_set_and_warm_calls_follow_the_setting(cards, monkeypatch):
    """The third call under each setting is a replay. Each finds the tile counter as the one before left it."""
    driver, inputs = cards(90), attention_inputs()
    for setting in ("", "1", "0"):
        monkeypatch.setenv(SETTING, setting)
        for _ in range(3):
            assert_attention(*attend(*inputs), *inputs, causal=True)
    assert [launch.dependent for launch in driver.launches] == [False] * 3 + [True] * 3 + [False] * 3
    # The last parameter lets the next kernel start early. With the setting off, not even another library's may.
    assert all(int.from_bytes(launch.parameters[-1], "little") == launch.dependent for launch in driver.launches)


@pytest.mark.parametrize(("capability", "arch", "dependent"), [(90, "", True), (90, "80", False), (86, "", False)])
def test_only_a_branch_that_waits_is_a_dependent(cards, monkeypatch, capability, arch, dependent):
    monkeypatch.setenv(SETTING, "1")
    monkeypatch.setenv("TURNOUT_ARCH", arch)
    driver = cards(capability)
    check_matmul()
    assert [launch.dependent for launch in driver.launches] == [dependent]


def test_a_bundle_from_before_the_wait_is_never_a_dependent(cards, monkeypatch, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data" / "format1.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    monkeypatch.setenv(SETTING, "1")
    driver = cards(90)
    driver.bundles.append(tmp_path)
    a, c = randn(8, 24).to(torch.float16), randn(8, 8).to(torch.float16)
    tn.open_bundle(tmp_path)["product"](a, a, c)
    assert [(launch.module.target, launch.dependent) for launch in driver.launches] == [("sm_90a", False)]


def test_a_bad_setting_is_refused(cards, monkeypatch):
    monkeypatch.setenv(SETTING, "yes")
    cards(90)
    with pytest.raises(tn.DeviceError, match=f"{SETTING} is 'yes', but must be 0 or 1"):
        check_matmul()


@pytest.mark.parametrize("kernel", ["gemm", "attention"])
def test_the_assembler_moves_no_global_access_above_the_wait(bundle, kernel):
    """The simulator checks the PTX. In SASS the wait is ACQBULK, and set-up and roles lie in their source's order."""
    opened = Bundle(bundle)
    variant = next(variant for variant in opened.kernels[kernel].variants if variant.arch.name == "sm90")
    opcodes = [text.split()[0] for text in disassembled(opened.read(variant.launches[0], "cubin")).values()]
    accesses = ("LDG", "STG", "ATOMG", "RED", "UTMALDG", "UTMASTG", "UTMAREDG")
    first_access = next(n for n, opcode in enumerate(opcodes) if opcode.startswith(accesses))
    first_barrier = next(n for n, opcode in enumerate(opcodes) if opcode.startswith("SYNCS"))
    assert first_barrier < opcodes.index("ACQBULK") < opcodes.index("PREEXIT") < first_access
