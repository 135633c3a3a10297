"""Makes up a variant's arguments: sizes around its tiles' edges that meet its requirements and its picks."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from turnout.dsl.declarations import Choice, ScalarType, TensorType, chosen
from turnout.dsl.definition import Definition
from turnout.dsl.dtypes import boolean
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, VariantError
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import mistake, values_in
from turnout.dsl.ir.statements import Access, Load, Loop, Matmul, Program, Store, Tiles, each, walk
from turnout.dsl.signature import source_of
from turnout.providers import host
from turnout.runtime.arguments import Call, check_call, python_number
from turnout.runtime.manifest import Interface
from turnout.tools.check.arrays import Array, geometry_for, random_values

KINDS = ("ragged", "whole", "tiny", "ragged", "empty")
MOST_LONG = 3  # cases in which one loop goes round its pipeline's buffers several times
TRIES, ENOUGH = 400, 40  # draws for one case, and how many that are allowed may be compared by their picks
GIVEN_CHANCE = 0.6  # that an optional tensor is given
MOST_ELEMENTS = 1 << 21  # in a tensor
_REFUSALS = (ArgumentError, ArgumentTypeError, VariantError)


class Case(NamedTuple):
    call: Call
    contents: dict[str, Array | None]  # None for what must be left unwritten


class Draw(NamedTuple):
    """Arguments that the variant accepts, before its tensors are filled."""

    call: Call
    supplied: Mapping[str, Any]  # what the kernel's `check_inputs` gave
    picks_missed: int  # on how many axes these arguments would choose another variant


class Cases:
    """The cases of one variant. Each is of one kind, which says how its sizes stand to the tiles that cover them:

    ragged   a little more or less than a whole number of tiles
    whole    one or two tiles
    tiny     as small as alignment allows
    empty    one size is 0, and the others are ragged
    long     one size that a loop walks has over five tiles, and the others are ragged
    """

    def __init__(self, definition: Definition, interface: Interface, program: Program, choice: Choice) -> None:
        self.definition, self.interface, self.program, self.choice = definition, interface, program, choice
        self.tensors = {p.name: p for p in interface.parameters if isinstance(p, TensorType)}
        self.scalars = {p.name: p for p in interface.parameters if isinstance(p, ScalarType)}
        self.requirements = host.requirements(program)
        accesses = [stmt for stmt in walk(program.body) if isinstance(stmt, Access)]
        self.flags = {stmt.access.tensor.name for stmt in accesses if not isinstance(stmt, Load | Store)}
        self.refusal = ""  # the reason for the last draw that was refused
        self.steps: dict[str, int] = {}  # what each named size must be a multiple of
        for tensor in self.tensors.values():
            unit, align = tensor.geometry(choice)
            for n, name in enumerate(tensor.dimensions):
                step = align // chosen(tensor.dtype, choice).bytes if n == unit and len(tensor.dimensions) > 1 else 1
                if isinstance(name, str):
                    self.steps[name] = max(self.steps.get(name, 1), step)
        self.tiles = dict(self.steps)  # the most of it that one access covers
        self.walked: set[str] = set()  # the sizes that a loop goes through, tile by tile
        # Where a kernel multiplies matrices, those launches set the sizes. Another's tiles may be far longer.
        launches = each(Tiles, program.body)
        main = [launch for launch in launches if each(Matmul, launch.body)]
        self.measure(launches, skipped=self.measure(main, skipped=set()))

    def measure(self, launches: list[Tiles], skipped: set[str]) -> set[str]:
        """Learns the tiles in which these launches access named sizes, and gives the names."""
        defined, indices = definitions(list(launches)), {loop.target for loop in each(Loop, launches)}
        met = set()
        for box in (stmt.access for stmt in walk(launches) if isinstance(stmt, Access)):
            for n, name in enumerate(self.tensors[box.tensor.name].dimensions):
                if isinstance(name, str) and name not in skipped:
                    met.add(name)
                    covered = max([box.size(n), *box.origin[n].shape])
                    self.tiles[name] = max(self.tiles[name], covered)
                    if covered > 1 and not indices.isdisjoint(depends_on(values_in(box.origin[n]), defined)):
                        self.walked.add(name)
        return met

    def draw(self, seed: int) -> Iterator[Case]:
        """One of each kind, if there is one."""
        walked = sorted(self.walked, key=lambda name: (-self.tiles[name], name))[:MOST_LONG]
        kinds = [*((kind, None) for kind in KINDS), *(("long", name) for name in walked)]
        for number, (kind, long) in enumerate(kinds):
            random = np.random.default_rng([seed, number])
            if best := self.best_draw(random, kind, long):
                yield Case(best.call, {name: self.contents(random, name, best) for name in best.call.given})

    def best_draw(self, random: np.random.Generator, kind: str, long: str | None) -> Draw | None:
        """Prefers arguments that would pick this very variant, since it is those that it will meet."""
        accepted: list[Draw] = []
        for attempt in range(TRIES):
            try:
                accepted.append(self.attempt(random, kind, long, freedom=attempt / TRIES))
            except _REFUSALS as refusal:
                self.refusal = str(refusal)
                continue
            if accepted[-1].picks_missed == 0 or len(accepted) == ENOUGH:
                break
        return min(accepted, key=lambda draw: draw.picks_missed, default=None)

    def attempt(self, random: np.random.Generator, kind: str, long: str | None, freedom: float) -> Draw:
        """Raises what the kernel raises if it refuses. As `freedom` rises to 1, more sizes are of other kinds."""
        odd_one = long or random.choice(list(self.tiles) or [""])
        sizes = {name: self.size(random, name, kind, name == odd_one, freedom) for name in self.tiles}
        supplied = self.supplied(random, sizes)
        sizes |= self.sizes_in(supplied)

        values: dict[str, Any] = {}
        for name, tensor in self.tensors.items():
            # The chance is drawn even for a tensor that is supplied, so that supplying one changes no other.
            by_chance = not tensor.optional or random.random() < GIVEN_CHANCE
            is_given = supplied[name] is not None if name in supplied else by_chance
            if is_given:
                shape = self.shape(name, sizes, supplied.get(name))
                values[name] = geometry_for(tensor, self.choice, shape, padded=kind != "whole")
        for name, scalar in self.scalars.items():
            values[name] = python_number(name, supplied[name] if name in supplied else _scalar(random, scalar))

        call = check_call(self.interface, self.program.arch, values, self.choice)
        self.requirements(call)
        return Draw(call, supplied, self.picks_missed(values))

    def size(self, random: np.random.Generator, name: str, kind: str, is_odd_one: bool, freedom: float) -> int:
        tile, step = self.tiles[name], self.steps[name]
        if is_odd_one and kind in ("empty", "long"):
            return 0 if kind == "empty" else 5 * tile + step
        if random.random() < freedom:
            return int(step * random.integers(1, 2 * tile // step + 3))
        if kind == "whole":
            return int(tile * random.integers(1, 3))
        if kind == "tiny":
            return step
        ragged = [tile - step, tile + step]
        if tile > step:
            ragged.append(2 * tile + step)
        return int(max(random.choice(ragged), step))

    def sizes_in(self, supplied: Mapping[str, Any]) -> dict[str, int]:
        """Those that `check_inputs` sets, by name or by the shape of an array."""
        sizes = {name: int(size) for name, size in supplied.items() if name in self.tiles and name not in self.tensors}
        for name, tensor in self.tensors.items():
            array = supplied.get(name)
            if isinstance(array, np.ndarray):
                sizes |= {d: size for d, size in zip(tensor.dimensions, array.shape) if isinstance(d, str)}
        return sizes

    def shape(self, name: str, sizes: dict[str, int], supplied: Any) -> list[int]:
        if isinstance(supplied, np.ndarray):
            shape = list(supplied.shape)
        else:
            dimensions = self.tensors[name].dimensions
            shape = [sizes[d] if isinstance(d, str) else int(chosen(d, self.choice)) for d in dimensions]
        if math.prod(shape) > MOST_ELEMENTS:
            raise ArgumentError(f"{name} would have more than {MOST_ELEMENTS:,} elements")
        return shape

    def supplied(self, random: np.random.Generator, sizes: dict[str, int]) -> Mapping[str, Any]:
        given = self.definition.supplied({**sizes, "arch": self.program.arch, **self.choice, "random": random})
        source = source_of(self.definition.function)
        if not isinstance(given, Mapping):
            raise mistake(source, f"check_inputs must return a dict, not {type(given).__name__}")
        for name in given.keys() - {*sizes, *self.tensors, *self.scalars}:
            raise mistake(source, f"check_inputs gives {name!r}, which is neither an argument nor a dimension")
        plain = (None, ...)
        return {
            name: np.asarray(value) if name in self.tensors and not any(value is other for other in plain) else value
            for name, value in given.items()
        }

    def picks_missed(self, values: dict[str, Any]) -> int:
        """On how many axes these arguments would choose another variant."""
        unpicked = {axis: value for axis, value in self.choice.items() if axis not in self.interface.picks}
        with contextlib.suppress(*_REFUSALS):
            picked = check_call(self.interface, self.program.arch, values, unpicked).choice
            return sum(picked[axis] != value for axis, value in self.choice.items())
        return len(self.choice)

    def contents(self, random: np.random.Generator, name: str, draw: Draw) -> Array | None:
        array = draw.supplied.get(name)
        if isinstance(array, np.ndarray):
            return array
        geometry = draw.call.tensors[name]
        if name in self.flags and geometry.dtype.kind == "int":  # Flags, locks and counters start at zero.
            return np.zeros(geometry.shape, geometry.dtype.numpy)
        return None if self.tensors[name].role == "Out" else random_values(random, geometry.dtype, geometry.shape)


def _scalar(random: np.random.Generator, declared: ScalarType) -> Any:
    if declared.default is not None and random.random() < 0.5:
        return declared.default
    if declared.dtype is boolean:
        return random.random() < 0.5
    return random.choice([0, 1, 2, 7, 70] if declared.dtype.kind == "int" else [0.125, 0.25, 1.0])
