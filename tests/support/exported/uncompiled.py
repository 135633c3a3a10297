"""Bundles whose manifests are the compiler's own, and whose code only declares its parameters.

What a launch is given does not depend on its code, and the CuTe compiler takes nine tenths of a build's time.
"""

import hashlib
import struct

from turnout.dsl.arch import Branch
from turnout.runtime.bundle import Compiled
from turnout.runtime.manifest import Built, Launch, Variant, parameter_sizes
from turnout.runtime.writing import write_bundle

SYMBOL = "entry"
_ELF = struct.Struct("<4s28xQQ16x")  # its magic, and where its two tables start


def code_for(branch, parameters, text=""):
    """A launch's files. `text` tells them from those of another launch with the same parameters."""
    sizes, tag = parameter_sizes(parameters), hashlib.sha256(text.encode()).hexdigest()
    declared = ",\n".join(f".param .align {min(size, 64)} .b8 p{n}[{size}]" for n, size in enumerate(sizes))
    ptx = f"// {tag}\n.version 8.8\n.target {branch.cards.gpu_arch}\n.address_size 64\n"
    ptx += f".visible .entry {SYMBOL}(\n{declared}\n)\n{{\nret;\n}}\n"
    content = hashlib.sha256(ptx.encode()).digest() + bytes(range(256))
    cubin = _ELF.pack(b"\x7fELF", 0, _ELF.size + len(content)) + content
    return {"cubin": cubin, "ptx": ptx.encode(), "source": b""}


def uncompiled(blueprint):
    launches = [
        Launch(SYMBOL, each.threads, each.shared_bytes, each.cluster, each.blocks, each.parameters, 0, 0, [])
        for each in blueprint.launches
    ]
    variant = Variant(
        blueprint.arch, blueprint.choice, "", blueprint.steps, blueprint.workspace, launches, blueprint.only_read
    )
    return Compiled(variant, [code_for(blueprint.arch, each.parameters, each.source) for each in blueprint.launches])


def by_hand(choice, parameters, steps=(), changes=None, **launch):
    """A variant for sm90 with one launch, which no kernel was traced for."""
    sizes = {"threads": 32, "shared_bytes": 0, "cluster": 1, "blocks": 1} | launch
    launches = [Launch(SYMBOL, **sizes, parameters=parameters, registers=0, spilled_bytes=0, notices=[])]
    variant = Variant(Branch.sm90, choice, "", list(steps), 0, launches, changes=changes or {})
    return Compiled(variant, [code_for(Branch.sm90, parameters)])


def write(folder, interface, compiled, ruled_out=None, options=()):
    folder.mkdir(exist_ok=True)
    built = Built(interface, False, list(options), [each.variant for each in compiled], ruled_out or {}, "no compiler")
    write_bundle(folder, built, [each.files for each in compiled])
