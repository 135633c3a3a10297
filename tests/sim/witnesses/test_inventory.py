"""Each form that Turnout emits has a witness, or is on the list of those that have none."""

import importlib
from pathlib import Path

import pytest
from witnesses.claims import claims_of
from witnesses.forms import MapMode, forms_of

from turnout.dsl.selection import Selection
from turnout.lowering.driver.build import lower_variant
from turnout.tools.cli.targets import find_target

# Between them these use every kind of matrix and copy instruction. An axis that is not named has its first value.
SAMPLES = {
    "mma.sync": ("gemm", "sm80", "dtype=f16,a_major=m,b_major=k,size=small"),
    "MN-major operands": ("gemm", "sm90", "dtype=f16,a_major=m,b_major=n,size=large"),
    "FP8 and gathered pages": ("attention", "sm90", "dtype=e4m3,head_dim=96,softcap=true,varlen=true,paged_kv=rows"),
    "multicast": ("attention", "sm90", "dtype=bf16,head_dim=192,cluster=true"),
    "ragged additions by TMA": ("attention_backward", "sm90", "dtype=f16,head_dim=96,varlen=true"),
    "atomic additions": ("attention_backward", "sm80", "dtype=bf16,head_dim=64"),
    "a peer's shared memory": ("layer_norm", "sm90", "dtype=bf16,align=16,width=65536,warps=16"),
    "FP8 by mma.sync": ("attention", "sm89", "dtype=e4m3,head_dim=64"),
    "TMA beside mma.sync": ("attention", "sm120", "dtype=e4m3,head_dim=64"),
    "additions beside mma.sync": ("attention_backward", "sm120", "dtype=bf16,head_dim=64"),
    "mixed precision": ("rms_norm", "sm120", "dtype=bf16,align=16,width=1024,warps=4"),
}

# Why Triton 3.6 cannot witness each. docs/simulator.md lists them too, with what else tests them.
UNWITNESSED = {
    # Its shapes are powers of two.
    "wgmma, n48",
    "wgmma, n96",
    "wgmma, n192",
    # It launches clusters, but fails to compile an exchange between their blocks.
    "TMA load, multicast::cluster",
    "barrier.cluster.arrive",
    "barrier.cluster.arrive.relaxed",
    "barrier.cluster.wait",
    "cvta.to.shared::cluster.u64",
    "fence.mbarrier_init.release.cluster",
    "mapa.shared::cluster.u32",
    "mbarrier.arrive.shared::cluster.b64",
    "st.shared::cluster.b32",
    # It spells these in another way, which has a witness.
    "TMA load, into shared::cta",
    "cp.async, zero fill by predicate",
    "red.global.add.f32",
    # It converts first, where NVIDIA's compiler folds the conversion into the sum.
    "add.rn.f32.f16",
    # It has no operation for these. Inline PTX would be our own reading of the manual again.
    "atom.global.inc.u32",
    "bar.arrive",
    "tanh.approx.f32",
}


def witnessed():
    names = [path.stem for path in Path(__file__).parent.glob("test_*.py")]
    return {claim for name in names for claim in claims_of(importlib.import_module(f".{name}", __package__))}


def emitted(target, arch, only):
    definition = find_target(target)
    arch, choice = next(iter(Selection([arch], [only]).variants(definition.signature.axes)))
    program = definition.trace(arch, choice)
    compiled = lower_variant(program, choice).compile()
    dtypes = {tensor.name: tensor.dtype.name for tensor in program.tensors}

    forms = set()
    for launch, files in zip(compiled.variant.launches, compiled.files):
        maps = {
            position: MapMode(dtypes[parameter["tensor"]], parameter["swizzle"], ragged="end" in parameter)
            for position, parameter in enumerate(launch.parameters)
            if parameter["kind"] == "tensor_map"
        }
        forms |= forms_of(files["ptx"].decode(), maps)
    return forms


@pytest.mark.long
def test_the_list_has_just_the_forms_that_are_emitted_and_not_witnessed():
    """A new form needs a witness or a place on the list. One that gains a witness or goes out of use must leave."""
    every_form = {form for sample in SAMPLES.values() for form in emitted(*sample)}
    assert every_form - witnessed() == UNWITNESSED
