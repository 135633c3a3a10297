"""Takes each barrier, wait and fence out of the shipped kernels' PTX in turn, and has `turnout check` look for it.

`python tests/support/mutants.py [NAME...]` lists the mutants that it does not catch.
"""

import dataclasses
import re
import sys
from collections import Counter

from turnout.dsl.selection import Selection
from turnout.lowering.driver.build import lower_variant
from turnout.providers.interface import describe_interface
from turnout.tools.check.variant import Checker
from turnout.tools.cli.targets import find_target

SYNCHRONISES = re.compile(
    r"(?<![\w.])(?:bar\.(?:sync|arrive)|barrier\.|fence\.|wgmma\.(?:fence|wait_group)|cp\.async\.(?:bulk\.)?wait_group"
    r"|mbarrier\.try_wait\S* (?P<flag>\w+),)[^;]*;"
)
_PLAIN = "dtype=bf16,head_dim=128,mask=causal,softcap=false,varlen=false"
_FORWARD = f"{_PLAIN},paged_kv=false,append_kv=false,pack_gqa=false,split=false,short=false,cluster=false"
_PAGED = _FORWARD.replace("varlen=false,paged_kv=false", "varlen=true,paged_kv=rows")
_ROWS = "dtype=bf16,align=16,weight_dtype=bf16,residual_dtype=none"
_SCAN = "dtype=bf16,dt_dtype=bf16,skip_dtype=f32,bias_dtype=f32,state_dim=64,packed=false"
VARIANTS = {
    **{f"gemm-{a}": ("gemm", a, "dtype=bf16,a_major=k,b_major=k,size=large") for a in ("sm80", "sm90")},
    **{f"attention-{a}": ("attention", a, _FORWARD) for a in ("sm80", "sm90")},
    "paged-sm90": ("attention", "sm90", _PAGED),
    "fp8-sm90": ("attention", "sm90", _FORWARD.replace("bf16", "e4m3")),
    "cluster-sm90": ("attention", "sm90", _FORWARD.replace("causal", "none").replace("cluster=false", "cluster=true")),
    **{f"backward-{a}": ("attention_backward", a, f"{_PLAIN},deterministic=false") for a in ("sm80", "sm90")},
    **{f"scan-{a}": ("mamba_chunk_scan", a, _SCAN) for a in ("sm80", "sm90")},
    "softmax-sm80": ("softmax", "sm80", "dtype=bf16,align=16,width=4096,warps=4"),
    "norm-sm90": ("layer_norm", "sm90", f"{_ROWS},width=65536,warps=16"),
}


def prepared(target, arch, only):
    """A checker for the first such variant, and its code."""
    definition = find_target(target)
    (arch, choice), *_ = Selection([arch], [only] if only else []).variants(definition.signature.axes)
    program = definition.trace(arch, choice)
    checker = Checker(definition, describe_interface(definition), program, choice, 0)
    return checker, lower_variant(program, choice).compile()


def changed(compiled, launch, found, text):
    """With other text in place of one match, on the same lines."""
    ptx = found.string[: found.start()] + text + "\n" * found[0].count("\n") + found.string[found.end() :]
    files = [each | {"ptx": ptx.encode()} if n == launch else each for n, each in enumerate(compiled.files)]
    return dataclasses.replace(compiled, files=files)


def outcomes(name):
    """Each instruction and its line, with "caught", "harmless" or "not run".

    A harmless one ran, and in every case all accesses were ordered without it.
    """
    checker, compiled = prepared(*VARIANTS[name])
    assert not checker.check(compiled).fault
    for launch, files in enumerate(compiled.files):
        for found in SYNCHRONISES.finditer(files["ptx"].decode()):
            passes = f"mov.pred {found['flag']}, 1;" if found["flag"] else ""
            if checker.check(changed(compiled, launch, found, passes), locates=False).fault:
                outcome = "caught"
            else:
                runs = "trapped" in checker.check(changed(compiled, launch, found, "trap;"), locates=False).fault
                outcome = "harmless" if runs else "not run"
            yield " ".join(found[0].split()), launch, found.string.count("\n", 0, found.start()) + 1, outcome


if __name__ == "__main__":
    for name in sys.argv[1:] or VARIANTS:
        counts = Counter()
        for text, launch, line, outcome in outcomes(name):
            counts[outcome] += 1
            if outcome != "caught":
                print(f"  {name}, launch {launch}, line {line}: {outcome}: {text[:70]}", flush=True)
        print(name, dict(counts), flush=True)
