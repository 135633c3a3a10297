"""Seeded random calls, good and bad, for which exported C must launch or refuse exactly as Python does.

With tests/support on the path, `python -m exported.random_calls FIRST LAST [KERNEL...]` tries a range of seeds. Each
seed takes a few variants of every shipped kernel and of the samples. It prints how their calls ended, as JSON.
"""

import argparse
import contextlib
import json
import math
import random
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from driver import library
from exported import samples
from exported.building import SANITIZERS, exported_library
from exported.calling import CPU, CUDA, Tensor
from exported.comparing import CAPABILITIES, both
from exported.uncompiled import uncompiled, write

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.declarations import ScalarType, options
from turnout.dsl.dtypes import DTYPES
from turnout.dsl.errors import RuledOut
from turnout.dsl.labels import label
from turnout.dsl.operations import integer_range
from turnout.dsl.selection import Selection
from turnout.providers.interface import describe_interface
from turnout.tools.check.cases import KINDS, Cases
from turnout.tools.cli.jobs import named_blueprint
from turnout.tools.cli.targets import shipped_kernels

SAMPLE_FACTOR = 4  # The samples cost little to lower, so they get this many times the variants and the calls.
GOOD_CALLS = 4  # for each variant, from which all others are made
SIZES = (0, 1, 2, 3, 8, 64, 100, 128, 1000, 4096, 2**16, 2**20 + 8, 2**30, 2**31 - 2**20, 2**31)
FLOATS = (0.0, -0.0, 0.1, 0.125, 0.5, -2.5, 7.0, 30.0, 123456.0, 1e-05, 1e-42, 3e38, math.inf, math.nan)
ODD_DTYPES = ((2, 64, 1), (5, 64, 1), (2, 16, 2), (1, 16, 1), (17, 4, 1), (3, 8, 1))


class Source:
    """Some variants of one kernel, and calls that each of them accepts."""

    def __init__(self, definition, seed, count):
        self.random = random.Random(f"{definition.name} {seed}")
        self.definition, self.interface = definition, describe_interface(definition)
        self.blueprints, self.ruled_out, self.good = [], {}, []
        axes = self.interface.axes
        wanted = Selection(arch=[branch.name for branch in Branch]).variants(axes, definition.default_sets)
        self.random.shuffle(wanted)
        wanted.insert(0, next((each for each in wanted if each[0] is Branch.sm90), wanted[0]))
        tried = set()
        for branch, choice in wanted:
            title = label(branch, choice, axes)
            if len(self.blueprints) < count and title not in tried:
                tried.add(title)
                try:
                    self._add(definition.trace(branch, choice), choice)
                except RuledOut as reason:
                    self.ruled_out.setdefault(str(reason), []).append(title)

    def _add(self, program, choice):
        self.blueprints.append(named_blueprint(program, choice))
        cases = Cases(self.definition, self.interface, program, choice)
        generator = np.random.default_rng(self.random.getrandbits(32))
        for kind in self.random.sample(KINDS, GOOD_CALLS):
            if draw := cases.best_draw(generator, kind, None):
                self.good.append((program.arch, draw.call))

    def call(self):
        """Arguments and settings: a good call, with up to three things changed."""
        draw = self.random
        branch, good = draw.choice(self.good)
        card = draw.choice([branch.value] * 24 + list(CAPABILITIES))
        arguments = {name: _as_c_prints(value) for name, value in good.scalars.items()}
        for n, name in enumerate(good.given, 1):
            geometry = good.tensors[name]
            dtype, device = (geometry.dtype.dlpack, geometry.dtype.bits, 1), (CUDA, CAPABILITIES.index(card))
            address = (n << 56) + 16 * draw.getrandbits(20)
            arguments[name] = Tensor(address, geometry.shape, geometry.strides, dtype, device)
        pinned = draw.choice([1, 1, 0.8, 0.3, 0])
        arguments |= {axis: value for axis, value in good.choice.items() if draw.random() < pinned}
        for change in draw.choices(CHANGES, k=draw.choice([0, 1, 1, 1, 2, 3])):
            tensors = [name for name, value in arguments.items() if isinstance(value, Tensor)]
            with contextlib.suppress(IndexError):  # The call has nothing of the kind to change.
                change(draw, self.interface, arguments, draw.choice(tensors))
        capability = draw.choice([0] * 30 + list(CAPABILITIES[:-1]))
        return arguments, {"capability": capability, "dependent_launch": draw.random() < 0.2}


def _as_c_prints(value):
    """C has only the f32 of a number, and Python's messages show the number as it was passed."""
    return float(str(value)) if isinstance(value, np.floating) else value


def _packed(shape):
    return tuple(min(math.prod(shape[n + 1 :]), 2**62) for n in range(len(shape)))


def _with(items, n, item):
    return (*items[:n], item, *items[n + 1 :])


def _any_dimension(draw, tensor):
    return draw.choice(range(len(tensor.shape)))


def resize_everywhere(draw, interface, arguments, name):
    """A named dimension, in every tensor that has it, so that the call stays good or its arithmetic overflows."""
    declared = {tensor.name: tensor.dimensions for tensor in interface.tensors if tensor.name in arguments}
    dimension, size = draw.choice(declared[name]), draw.choice(SIZES)
    for each, dimensions in declared.items():
        tensor = arguments[each]
        if dimension in dimensions and len(dimensions) == len(tensor.shape):
            shape = tuple(size if its == dimension else old for its, old in zip(dimensions, tensor.shape))
            if math.prod(shape) < 2**52:
                arguments[each] = replace(tensor, shape=shape, strides=draw.choice([None, _packed(shape)]))


def resize_one(draw, interface, arguments, name):
    tensor = arguments[name]
    shape = _with(tensor.shape, _any_dimension(draw, tensor), draw.choice(SIZES))
    arguments[name] = replace(tensor, shape=shape, strides=tensor.strides or _packed(tensor.shape))


def change_rank(draw, interface, arguments, name):
    shape = draw.choice([arguments[name].shape[1:], (1, *arguments[name].shape), ()])
    arguments[name] = replace(arguments[name], shape=shape, strides=None)


def change_stride(draw, interface, arguments, name):
    tensor = arguments[name]
    n, strides = _any_dimension(draw, tensor), tensor.strides or _packed(tensor.shape)
    stride = draw.choice([0, 1, 8, -8, 2**40, strides[n] + 1, strides[n] + 4, strides[n] // 2, strides[n] * 2])
    arguments[name] = replace(tensor, strides=_with(strides, n, min(stride, 2**62)))


def transpose(draw, interface, arguments, name):
    tensor = arguments[name]
    order = draw.sample(range(len(tensor.shape)), len(tensor.shape))
    strides = dict(zip(order, _packed([tensor.shape[n] for n in order])))
    arguments[name] = replace(tensor, strides=tuple(strides[n] for n in sorted(strides)))


def change_dtype(draw, interface, arguments, name):
    """Of one tensor, or of all that have the same."""
    (declared,) = (tensor for tensor in interface.tensors if tensor.name == name)
    known = draw.choice([options(declared.dtype), list(DTYPES.values())])
    dtype = draw.choice([(each.dlpack, each.bits, 1) for each in known] * 4 + [draw.choice(ODD_DTYPES)])
    old, everywhere = arguments[name].dtype, draw.random() < 0.5
    for each, tensor in arguments.items():
        if each == name or (everywhere and isinstance(tensor, Tensor) and tensor.dtype == old):
            arguments[each] = replace(tensor, dtype=dtype)


def misalign(draw, interface, arguments, name):
    arguments[name] = replace(arguments[name], byte_offset=draw.choice([1, 2, 4, 8, 16]))


def overlay(draw, interface, arguments, name):
    other = draw.choice([value for value in arguments.values() if isinstance(value, Tensor)])
    arguments[name] = replace(arguments[name], data=other.data + 16 * draw.choice([0, 1, -1, 4, 9, -64, 1000]))


def move(draw, interface, arguments, name):
    """To another device than the others. With all on the CPU, Python would run the simulator."""
    others = [value for each, value in arguments.items() if isinstance(value, Tensor) and each != name]
    if any(tensor.device[0] == CUDA for tensor in others):
        arguments[name] = replace(arguments[name], device=draw.choice([(CPU, 0), (CUDA, 1), (13, 4)]))


def leave_out(draw, interface, arguments, name):
    if any(isinstance(value, Tensor) and value.device[0] == CUDA for each, value in arguments.items() if each != name):
        del arguments[name]


def add_optional(draw, interface, arguments, name):
    declared = draw.choice([tensor for tensor in interface.tensors if tensor.name not in arguments])
    given = (tensor for tensor in interface.tensors if tensor.name in arguments)
    sizes = {each: size for tensor in given for each, size in zip(tensor.dimensions, arguments[tensor.name].shape)}
    shape = tuple(each if type(each) is int else sizes.get(each, 16) for each in declared.dimensions)
    dtype = draw.choice(options(declared.dtype))
    if math.prod(shape) < 2**52:
        arguments[declared.name] = Tensor(127 << 56, shape, None, (dtype.dlpack, dtype.bits, 1), arguments[name].device)


def change_scalar(draw, interface, arguments, name):
    scalar = draw.choice([each for each in interface.parameters if isinstance(each, ScalarType)])
    if scalar.dtype.kind == "int":
        held = integer_range(scalar.dtype)
        values = [value for value in (-1, 0, 1, 2, 7, 128, 2**20, held[0], held[-1]) if value in held]
    else:
        values = FLOATS if scalar.dtype is tn.f32 else (False, True)
    arguments[scalar.name] = draw.choice(values)


def change_axis(draw, interface, arguments, name):
    axis = draw.choice(list(interface.axes.values()))
    arguments[axis.name] = draw.choice([*axis.values, *axis.values, 0, 1, 999])


CHANGES = [resize_everywhere] * 4 + [change_scalar, change_axis, overlay] * 2
CHANGES += [resize_one, change_rank, change_stride, transpose, change_dtype, misalign, move, leave_out, add_optional]


def check(definition, seed, folder, variants=2, calls=200, flags=("-O0",), compiled=False):
    """Gives how many calls launched, and how many ended with each error."""
    source = Source(definition, seed, variants)
    assert source.good, f"found no call that {definition.name} accepts"
    made = [blueprint.compile() if compiled else uncompiled(blueprint) for blueprint in source.blueprints]
    write(folder / "bundle", source.interface, made, source.ruled_out, ["--only", "some"] * (seed % 2))
    built = exported_library(folder / "bundle", folder / "c", *flags)
    ends = Counter()
    with both(folder / "bundle", built) as sides:
        for _ in range(calls):
            arguments, settings = source.call()
            outcome = sides.compare(definition.name, arguments, **settings)
            ends["launched" if outcome.launches else outcome.code] += 1
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("kernels", nargs="*")
    parser.add_argument("--variants", type=int, default=2, help="of each shipped kernel")
    parser.add_argument("--calls", type=int, default=200, help="of each shipped kernel")
    parser.add_argument("--compiled", action="store_true", help="with the variants' real code")
    parser.add_argument("--optimised", action="store_true", help="with -O2")
    parser.add_argument("--sanitized", action="store_true", help="for a process that has libasan in LD_PRELOAD")
    arguments = parser.parse_args()
    flags = ["-O2" if arguments.optimised else "-O0", *(SANITIZERS if arguments.sanitized else [])]
    library.library()
    own = {kernel.__name__: definition_of(kernel) for kernel in samples.KERNELS}
    definitions = shipped_kernels() | own
    for seed in range(arguments.first, arguments.last):
        for name in arguments.kernels or definitions:
            sizes = [size * (SAMPLE_FACTOR if name in own else 1) for size in (arguments.variants, arguments.calls)]
            with tempfile.TemporaryDirectory() as folder:
                ends = check(definitions[name], seed, Path(folder), *sizes, flags, arguments.compiled)
            print(json.dumps({"seed": seed, "kernel": name, **ends}), flush=True)


if __name__ == "__main__":
    main()
