"""What lowering made of each line of a kernel, in words."""

import math
from collections.abc import Iterator

from turnout.dsl.ir.expressions import TRUE, Const, Expr, Source, values_in
from turnout.dsl.ir.statements import Assign, Stmt, each, walk
from turnout.lowering.analysis import bank_conflicts, register_budget
from turnout.lowering.analysis.register_budget import RegisterSplit
from turnout.lowering.ir.accesses import (
    Addresses,
    CopyVectors,
    LoadMatrices,
    LoadSpans,
    LoadVectors,
    Runs,
    StagePanel,
    StoreMatrices,
    StoreRuns,
    StoreVectors,
    TmaStore,
    TransposeMatrices,
)
from turnout.lowering.ir.atomics import AtomicAt, WaitAt
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Acquire, Await, TmaLoad
from turnout.lowering.ir.products import Mma, Product, Promote, TransposeWords
from turnout.lowering.ir.sync import (
    AwaitCopies,
    AwaitMatmuls,
    AwaitStores,
    BlockBarrier,
    ClusterBarrier,
    NamedBarrier,
    Turn,
)
from turnout.lowering.ir.tiles import Draw, Exchange, Pick, ScanRuns, Shuffle
from turnout.lowering.ir.values import Buffer, Registers, TensorMap, counts_of, round_up
from turnout.lowering.ir.work import Role
from turnout.lowering.layouts.register_layouts import thread_value_layout
from turnout.lowering.targets.copy_atoms import LOAD_WORDS, Space
from turnout.lowering.targets.limits import VECTOR_BYTES, WARP, WORD_BYTES

ROLES = {"produce": "producer", "transpose": "transposer", "compute": "compute"}


def roles(launch: Launch) -> list[str]:
    """Who does what, and with how many registers at most."""
    equal = register_budget.at_entry(launch)
    split = register_budget.register_split(launch) or RegisterSplit(equal, equal)
    lines = []
    for role in each(Role, launch.body):
        registers = split.compute if role.name == "compute" else split.producer
        lines.append(f"{ROLES[role.name]}: {_span(role.threads)}, up to {registers} registers")
    return lines


def notes(launch: Launch) -> dict[Source | None, list[str]]:
    """Each line's notes. One that several copies of a loop give stands once."""
    found: dict[Source | None, dict[str, None]] = {}

    def add(source: Source | None, note: str) -> None:
        found.setdefault(source, {})[note] = None

    for buffer in launch.buffers:
        add(buffer.source, f"shared: {describe_buffer(buffer)}")
    for exchange in launch.exchanges:
        add(exchange.source, f"exchange: {_exchange(exchange)}")
    for role in each(Role, launch.body):
        who = "" if role.name == "compute" else f"{ROLES[role.name]} "
        describe = _Describer(role)
        pending: list[str] = []
        for stmt in walk(role.body):
            pending += describe(stmt)
            while pending and stmt.source:  # A wait with no line of its own stands with the work that it precedes.
                add(stmt.source, who + pending.pop(0))
        for note in pending:
            add(launch.source, who + note)
    return {source: list(listed) for source, listed in found.items()}


def describe_buffer(buffer: Buffer) -> str:
    size = f"{buffer.slot_bytes:,} bytes at {buffer.offset:,}"
    if buffer.depth > 1:
        size = f"{buffer.depth} x {size}"
    return f"{buffer.name}, {buffer.dtype}, {size}, layout {buffer.layout}"


class _Describer:
    def __init__(self, role: Role) -> None:
        self.threads = round_up(len(role.threads), WARP)
        assigns = each(Assign, role.body)
        self.scalars = {stmt.target: stmt.value for stmt in assigns if not (stmt.target.mutable or stmt.target.shape)}

    def __call__(self, stmt: Stmt) -> Iterator[str]:
        yield from (_held(tile) for tile in stmt.defines if isinstance(tile, Registers) and tile.shape)
        if moved := self.move(stmt):
            yield f"move: {moved}"
        if product := _product(stmt):
            yield f"matmul: {product}"
        if isinstance(stmt, Draw):
            yield f"random: one call of the generator for every {stmt.served} of a thread's values"
        if wait := _wait(stmt):
            yield f"wait: {wait}"

    def conflicts(self, address: Expr, size: int = VECTOR_BYTES) -> str:
        if any(value.shape for value in values_in(address)):
            return "with bank conflicts that depend on the indices"
        ways = bank_conflicts.ways(bank_conflicts.addresses_of(address, self.threads, self.scalars), size)
        return "no bank conflict" if ways == 1 else f"{ways}-way bank conflict"

    def vectors(self, verb: str, tile: Expr, addresses: Addresses, space: Space) -> str:
        size = addresses.width * tile.dtype.bytes
        text = f"{space} {verb} of {size} bytes"
        if space == "shared":
            return f"{text}, {self.conflicts(addresses.address, size)}"
        return text if addresses.mask == TRUE else f"{text}, masked"

    def move(self, stmt: Stmt) -> str | None:
        match stmt:
            case LoadVectors():
                return self.vectors("load", stmt.target, stmt.addresses, stmt.space)
            case StoreVectors():
                return self.vectors("atomic add" if stmt.add else "store", stmt.value, stmt.addresses, stmt.space)
            case LoadMatrices() if stmt.atom is LOAD_WORDS:
                return f"shared load of {WORD_BYTES} bytes, {self.conflicts(stmt.address, WORD_BYTES)}"
            case LoadSpans():
                return _runs("load", stmt.runs, stmt.fill.dtype.bytes)
            case StoreRuns():
                return _runs("store", stmt.runs, stmt.value.dtype.bytes)
            case TransposeWords():
                loads, stores = self.conflicts(stmt.origin, WORD_BYTES), self.conflicts(stmt.destination)
                return f"transposed by loads, {loads}; stores, {stores}"
            case LoadMatrices() | StoreMatrices():
                return f"{stmt.atom}, {self.conflicts(stmt.address)}"
            case TransposeMatrices():
                return f"ldmatrix.trans, {self.conflicts(stmt.origin)}; stmatrix, {self.conflicts(stmt.destination)}"
            case CopyVectors():
                return f"{stmt.atom} of {VECTOR_BYTES} bytes, {self.conflicts(stmt.destination)}"
            case TmaLoad():
                text = f"{stmt.atom} of {_box(stmt.tensor_map)} into {stmt.buffer.name}"
                return text if stmt.multicast is None else f"{text}, multicast"
            case StagePanel():
                return f"{stmt.atom} into {stmt.buffer.name}"
            case TmaStore():
                return f"TMA {'adds to' if stmt.add else 'store of'} {_box(stmt.tensor_map)}"
            case Shuffle() if stmt.bits:
                return f"shuffles across {1 << len(stmt.bits)} lanes"
            case AtomicAt():
                return (
                    f"atomic {stmt.op} of {stmt.target.dtype.bytes} bytes"
                    + ", which orders memory" * stmt.orders_memory
                )
            case Pick() if stmt.partners:
                return "a shuffle for each value"
            case ScanRuns():
                bits = sum(len(level) for level in stmt.levels if isinstance(level, tuple))
                return f"shuffles across {1 << bits} lanes" if bits else None
        return None


def _runs(verb: str, runs: Runs, size: int) -> str:
    shifted = ", shifted in registers" if any(runs.shifts) else ""
    return f"global {verb} of {runs.width * size} bytes{shifted}, and of {size} at a row's ends"


def _held(tile: Registers) -> str:
    what = f"{tile.dtype} {tile.shape}"
    if tile.name:
        what = f"{tile.name}, {what}"
    layout = thread_value_layout(tile.axis_layouts, tile.shape)
    return f"registers: {what}, {register_budget.taken_by(tile)} a thread, layout {layout}"


def _exchange(stmt: Exchange) -> str:
    tile = stmt.value
    assert isinstance(tile, Registers)
    name = tile.name or stmt.target.name or "a tile"
    written, read = (math.prod(counts_of(each)) * tile.dtype.bytes for each in (tile, stmt.target))
    return (
        f"{name}, {tile.dtype} {tile.shape}, goes through shared memory, since {stmt.reason}. "
        f"A thread writes {written:,} bytes, waits at a barrier and reads {read:,}"
    )


def _product(stmt: Stmt) -> str | None:
    match stmt:
        case Product(atom=atom):
            where = "registers" if isinstance(stmt.a, Registers) else "shared memory"
            return f"{atom.instruction}, with the left operand in {where}"
        case Promote():
            return f"its partial sums are added into f32, {stmt.part.shape[1]} columns at a time"
        case Mma(atom=atom):
            count = math.prod(counts_of(stmt.target)) * WARP // math.prod(atom.c.shape)
            text = f"{atom.instruction}, {count} a warp for each {atom.k} of k"
            return f"{text}, each added into f32" if stmt.promoted else text
    return None


def _wait(stmt: Stmt) -> str | None:
    match stmt:
        case Acquire():
            return f"until a slot of {stmt.pipeline.name} is free"
        case Await():
            return f"until a slot of {stmt.pipeline.name} is full"
        case AwaitCopies() | AwaitMatmuls():
            what = "cp.async" if isinstance(stmt, AwaitCopies) else "wgmma"
            return f"for all but the last {stmt.pending} of the {what} groups" if stmt.pending else f"for every {what}"
        case WaitAt():
            return "until the flag has been signalled"
        case AwaitStores():
            return "until TMA has read what was staged"
        case Turn():
            return None if stmt.only_arrives else "for this warpgroup's turn"
        case BlockBarrier() | ClusterBarrier() | NamedBarrier(number=Const()):
            return "at a barrier"
    return None


def _box(tensor_map: TensorMap) -> str:
    return f"{tensor_map.tensor.name} in boxes of {' x '.join(str(n) for n in reversed(tensor_map.box) if n > 1)}"


def _span(threads: range) -> str:
    return f"thread {threads[0]}" if len(threads) == 1 else f"threads {threads[0]} to {threads[-1]}"
