"""What lowering made of each line of a kernel, in words."""

import math
from collections.abc import Iterator

from turnout.dsl.ir.expressions import TRUE, Expr, Source, Value
from turnout.dsl.ir.statements import Assign, Matmul, Stmt, each, walk
from turnout.lowering.analysis import bank_conflicts, register_budget
from turnout.lowering.ir import machine as m
from turnout.lowering.ir.launch import Launch
from turnout.lowering.layouts.register_layouts import thread_value_layout
from turnout.lowering.targets.archs import VECTOR_BYTES, WARP

ROLES = {"produce": "producer", "transpose": "transposer", "compute": "compute"}


def roles(launch: Launch) -> list[str]:
    """Who does what, and with how many registers at most."""
    kept, compute = register_budget.register_split(launch) or (register_budget.at_entry(launch),) * 2
    return [
        f"{ROLES[role.name]}: {_span(role.threads)}, up to {compute if role.name == 'compute' else kept} registers"
        for role in each(m.Role, launch.body)
    ]


def notes(launch: Launch) -> dict[Source | None, list[str]]:
    """Each line's notes. One that several copies of a loop give stands once."""
    found: dict[Source | None, dict[str, None]] = {}

    def add(source: Source | None, note: str) -> None:
        found.setdefault(source, {})[note] = None

    for buffer in launch.buffers:
        size = f"{buffer.depth} x " * (buffer.depth > 1) + f"{buffer.slot_bytes:,} bytes at {buffer.offset:,}"
        add(buffer.source, f"shared: {buffer.name}, {buffer.dtype}, {size}, layout {buffer.layout}")
    for role in each(m.Role, launch.body):
        who = "" if role.name == "compute" else f"{ROLES[role.name]} "
        describe, pending = _Describer(role), list[str]()
        for stmt in walk(role.body):
            pending += describe(stmt)
            while pending and stmt.source:  # A wait with no line of its own stands with the work that it precedes.
                add(stmt.source, who + pending.pop(0))
        for note in pending:
            add(launch.source, who + note)
    return {source: list(listed) for source, listed in found.items()}


class _Describer:
    def __init__(self, role: m.Role) -> None:
        self.threads = -(-len(role.threads) // WARP) * WARP
        assigns = each(Assign, role.body)
        self.scalars = {s.target: s.value for s in assigns if not (s.target.mutable or s.target.shape)}

    def __call__(self, stmt: Stmt) -> Iterator[str]:
        yield from (_held(tile) for tile in stmt.defines if isinstance(tile, m.Registers) and tile.shape)
        if moved := self.move(stmt):
            yield f"move: {moved}"
        if product := _product(stmt):
            yield f"matmul: {product}"
        if wait := _wait(stmt):
            yield f"wait: {wait}"

    def conflicts(self, address: Expr, size: int = VECTOR_BYTES) -> str:
        ways = bank_conflicts.ways(bank_conflicts.addresses_of(address, self.threads, self.scalars), size)
        return "no bank conflict" if ways == 1 else f"{ways}-way bank conflict"

    def vectors(self, verb: str, tile: Expr, addresses: m.Addresses, space: str) -> str:
        size = addresses.width * tile.dtype.bytes
        if space == "smem":
            return f"shared {verb} of {size} bytes, {self.conflicts(addresses.address, size)}"
        return f"global {verb} of {size} bytes" + ", masked" * (addresses.mask != TRUE)

    def move(self, stmt: Stmt) -> str | None:
        match stmt:
            case m.LoadVectors():
                return self.vectors("load", stmt.target, stmt.addresses, stmt.space)
            case m.StoreVectors():
                return self.vectors("atomic add" if stmt.add else "store", stmt.value, stmt.addresses, stmt.space)
            case m.LoadMatrices() | m.StoreMatrices():
                name = "ldmatrix" if isinstance(stmt, m.LoadMatrices) else "stmatrix"
                return f"{name}{'.trans' * stmt.transposed}, {self.conflicts(stmt.address)}"
            case m.TransposeMatrices():
                return f"ldmatrix.trans, {self.conflicts(stmt.origin)}; stmatrix, {self.conflicts(stmt.destination)}"
            case m.CopyVectors():
                return f"cp.async of {VECTOR_BYTES} bytes, {self.conflicts(stmt.destination)}"
            case m.TmaLoad():
                multicast = ", multicast" * (stmt.multicast is not None)
                return f"TMA load of {_box(stmt.tensor_map)} into {stmt.buffer.name}{multicast}"
            case m.TmaStore():
                return f"stmatrix into {stmt.buffer.name}, then TMA store of {_box(stmt.tensor_map)}"
            case m.TmaAdd():
                return f"TMA adds {stmt.tile.name} to {_box(stmt.tensor_map)}"
            case m.Shuffle(bits=bits) if bits:
                return f"shuffles across {1 << len(bits)} lanes"
            case m.ScanRuns(levels=levels) if count := sum(len(each) for each in levels if isinstance(each, tuple)):
                return f"shuffles across {1 << count} lanes"
        return None


def _held(tile: m.Registers) -> str:
    what = f"{tile.name}, " * bool(tile.name) + f"{tile.dtype} {tile.shape}"
    layout = thread_value_layout(tile.spreads, tile.shape)
    return f"registers: {what}, {register_budget.taken_by(tile)} a thread, layout {layout}"


def _product(stmt: Stmt) -> str | None:
    if isinstance(stmt, Matmul):
        return f"wgmma, with the left operand in {'registers' if isinstance(stmt.a, m.Registers) else 'shared memory'}"
    if isinstance(stmt, m.Promote):
        return f"its partial sums are added into f32, {stmt.part.shape[1]} columns at a time"
    if isinstance(stmt, m.Mma):
        return f"mma.sync, {_atoms(stmt.target)} a warp for each 16 of k"
    return None


def _atoms(accumulator: Value) -> int:
    return math.prod(spread.count for spread in m.spreads_of(accumulator)) // 4


def _wait(stmt: Stmt) -> str | None:
    match stmt:
        case m.Acquire():
            return f"until a slot of {stmt.ring.name} is free"
        case m.Await():
            return f"until a slot of {stmt.ring.name} is full"
        case m.AwaitCopies() | m.AwaitMatmuls():
            what = "cp.async" if isinstance(stmt, m.AwaitCopies) else "wgmma"
            return f"for all but the last {stmt.pending} of the {what} groups" if stmt.pending else f"for every {what}"
        case m.AwaitStaging():
            return "until TMA has read what was staged"
        case m.Barrier():
            return "at a barrier"
        case m.Turn(take=True):
            return "for this warpgroup's turn"
    return None


def _box(tensor_map: m.TensorMap) -> str:
    return f"{tensor_map.tensor.name} in boxes of {' x '.join(str(n) for n in reversed(tensor_map.box) if n > 1)}"


def _span(threads: range) -> str:
    return f"thread {threads[0]}" if len(threads) == 1 else f"threads {threads[0]} to {threads[-1]}"
