"""Each example runs as a user would run it."""

import re
import runpy
import subprocess
import sys

import pytest
from checkout import ROOT

EXAMPLES = ROOT / "examples"


def run(name, folder, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_transpose(tmp_path, arch):
    done = run("transpose.py", tmp_path)
    assert done.stdout == "transposed (200, 136) to (136, 200)\n"
    assert done.stderr.count("PTX simulator") == 1


def test_compile_to_cubins(tmp_path):
    output = run("compile_to_cubins.py", tmp_path).stdout
    assert re.findall(r"transpose-(sm\d+)-\S+\.cubin", output) == ["sm80", "sm86", "sm90"]
    assert output.endswith("compiler loaded: False\n")


@pytest.mark.long
def test_torch_module(tmp_path):
    assert float(re.search(r"relative error (\S+)", run("torch_module.py", tmp_path).stdout)[1]) < 1e-2


@pytest.mark.long
def test_three_branches(tmp_path):
    rows = re.findall(r"(sm\d+) on the \w+: matmul (\S+), attention (\S+)", run("three_branches.py", tmp_path).stdout)
    assert [arch for arch, *_ in rows] == ["sm80", "sm86", "sm90"]
    assert all(0 < float(error) < 5e-3 for _, *errors in rows for error in errors)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("flash_attention.py", "causal attention matches NumPy\n"),
        ("fused_gemm.py", "linear_gelu matches NumPy\nswiglu matches NumPy\n"),
        ("grouped_gemm.py", "263 tokens through 5 experts match NumPy\n"),
        ("custom_attention.py", "ALiBi in 3 documents matches NumPy\n"),
    ],
)
@pytest.mark.long(but="^90")
def test_the_kernels_that_a_user_writes_next(name, output, arch, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out == output


@pytest.mark.long
def test_a_pretrained_model_generates_from_a_bundle(tmp_path):
    output = run("generate.py", tmp_path, "--model", "distilbert/distilgpt2", "--tokens", "2").stdout
    ours, stock = map(float, re.search(r"logits: (\S+) with Turnout, (\S+) in eager", output).groups())
    assert 0 < ours < 2 * stock
    assert "sm90 attention" in output and output.endswith("The compiler was loaded: False\n")


def test_training_follows_torch(monkeypatch, capsys):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    runpy.run_path(str(EXAMPLES / "train_transformer.py"), run_name="__main__")
    losses = [
        tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) with Turnout, (\S+)", capsys.readouterr().out)
    ]
    assert len(losses) == 12 and losses[-1][0] < losses[0][0] / 2
    assert all(ours == pytest.approx(theirs, rel=0.01) for ours, theirs in losses)
