"""A whole emitted file: the helpers, a function for each role, the kernel, and an entry that only gets compiled."""

import re
from dataclasses import dataclass

from turnout.dsl.dtypes import e4m3
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, each, walk
from turnout.lowering.analysis.register_budget import register_split
from turnout.lowering.emit.expressions import TYPES
from turnout.lowering.emit.prelude import prelude
from turnout.lowering.emit.roles import emit_role
from turnout.lowering.emit.writer import Names, comment, identifier, wrap
from turnout.lowering.ir.launch import BUILT_IN, Launch
from turnout.lowering.ir.machine import (
    BLOCK,
    GROUP,
    SHARED_BASE,
    THREAD,
    WARP_INDEX,
    Role,
    TensorMap,
    TmaAdd,
    TmaLoad,
    TmaStore,
)
from turnout.lowering.targets.archs import WARP, WARPGROUP


@dataclass(frozen=True)
class Emitted:
    source: str
    parameters: list[TensorMap | Value]


def emit(launch: Launch, title: str) -> Emitted:
    roles = each(Role, launch.body)
    needs = {role: _needs(launch, role) for role in roles}
    on_host = [stmt.target for stmt in launch.host if isinstance(stmt, Assign)]
    maps = list(dict.fromkeys(item for role in roles for item in needs[role] if isinstance(item, TensorMap)))
    scalars = [value for value in on_host if any(value in needs[role] for role in roles)]
    names = Names()
    for value in BUILT_IN:
        names(value, value.name)
    things = {names(item, f"{item.tensor.name}_map"): item for item in maps} | {names(v, v.name): v for v in scalars}

    functions = []
    calls = {}
    for role in roles:
        taken = [names(v, "") for v in BUILT_IN if v in needs[role]]
        taken += [name for name, thing in things.items() if thing in needs[role]]
        # Each role counts its threads and warpgroups from 0.
        firsts = {names(THREAD, ""): role.threads.start, names(GROUP, ""): role.threads.start // WARPGROUP}
        passed = [f"{name} - {firsts[name]}" if firsts.get(name) else name for name in taken]
        calls[role] = f"{role.name}({', '.join(passed)})"
        header = wrap(f"def {role.name}({', '.join(taken)}):", 0)
        functions.append("\n".join(["@cute.jit", header, *emit_role(launch, role, names)]))
    functions += [_kernel(launch, things, calls, names), *_entry(launch, things)]
    code = "\n\n\n".join(functions)
    title = re.sub(r"(?<=coding)(?=[:=])", " ", title)  # Python would read what follows as the file's encoding.
    heading = [comment(title), comment("Emitted by Turnout. Its launcher packs the parameters; `entry` is never run.")]
    return Emitted("\n".join(heading) + f"\n\n{prelude(code)}\n\n\n{code}\n", list(things.values()))


def _needs(launch: Launch, role: Role) -> dict[TensorMap | Value, None]:
    statements = list(walk(role.body))
    needs: list[TensorMap | Value] = [s.tensor_map for s in statements if isinstance(s, TmaLoad | TmaStore | TmaAdd)]
    needs += [value for stmt in statements for value in stmt.reads] + [BLOCK, SHARED_BASE]
    needs += [THREAD] * (len(role.threads) > 1) + [GROUP] * (role.name == "compute" and launch.wgmma)
    if role.name == "produce":
        needs += [WARP_INDEX] * (len(role.threads) > 1) + ([launch.counter] if launch.counter else [])
    return dict.fromkeys(needs)


def _type(thing: TensorMap | Value) -> str:
    if isinstance(thing, TensorMap):
        return "cutlass.GridConstant[TensorMap]"
    return TYPES[thing.dtype.carrier]


def _kernel(launch: Launch, things: dict[str, TensorMap | Value], calls: dict[Role, str], names: Names) -> str:
    thread, group, block, base = (names(value, "") for value in (THREAD, GROUP, BLOCK, SHARED_BASE))
    kept = [name + ".get_ptr()" * isinstance(thing, TensorMap) for name, thing in things.items()]
    lines = [(1, f"keep({', '.join(kept)})")]
    carried = {name: x.dtype for name, x in things.items() if isinstance(x, Value) and x.dtype.carrier is not x.dtype}
    lines += [(1, f"{name} = {'to_e4m3' if kind is e4m3 else TYPES[kind]}({name})") for name, kind in carried.items()]
    lines += [
        (1, f"{base} = cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()"),
        (1, f"{block}, {thread} = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]"),
    ]
    if launch.wgmma:
        lines.append((1, f"{group} = cute.arch.make_warp_uniform({thread} // {WARPGROUP})"))
    *helpers, compute = calls
    if any(len(role.threads) > 1 for role in helpers):
        lines.append((1, f"{names(WARP_INDEX, '')} = cute.arch.make_warp_uniform({thread} // {WARP})"))
    if (blocks := launch.schedule.blocks) > 1:
        lines += [(1, f"{thread} += umod({block}, {blocks}) * {launch.schedule.threads}"), (1, "meet_cluster()")]
    if not launch.rings:
        lines.append((1, calls[compute]))
    else:
        split = register_split(launch)
        sync = "sync_cluster()" if launch.cluster > 1 else "cute.arch.sync_threads()"
        lines.append((1, f"if {thread} == 0:"))
        for ring in launch.rings:
            counts = f"{ring.depth}, {ring.writers}, {ring.readers}"
            lines.append((2, f"init_ring(barriers({base} + {ring.offset}), {counts})"))
        lines += [(2, "cute.arch.mbarrier_init_fence()"), (1, sync), (1, f"if {group} == 0:")]
        lines += [(2, f"cute.arch.setmaxregister_decrease({split[0]})")] if split else []
        for role in helpers:
            test = _selects(role.threads, names)
            lines += [(2, f"if {test}:"), (3, calls[role])] if test else [(2, calls[role])]
        lines.append((1, "else:"))
        lines += [(2, f"cute.arch.setmaxregister_increase({split[1]})")] if split else []
        lines.append((2, calls[compute]))
        if launch.cluster > 1:
            lines += [(1, "# No block may leave while a peer can still signal it."), (1, sync)]
    signature = ", ".join(f"{name}: {_type(thing)}" for name, thing in things.items())
    return "\n".join(
        ["@cute.kernel", wrap(f"def kernel({signature}):", 0), *(wrap(text, depth) for depth, text in lines)]
    )


def _selects(threads: range, names: Names) -> str | None:
    """The test for a role that takes the first thread of the producer's warpgroup, or its first or last warps."""
    if len(threads) == 1:
        return f"{names(THREAD, '')} == 0"
    if threads.start:
        return f"{names(WARP_INDEX, '')} >= {threads.start // WARP}"
    return f"{names(WARP_INDEX, '')} < {threads.stop // WARP}" if threads.stop < WARPGROUP else None


def _entry(launch: Launch, things: dict[str, TensorMap | Value]) -> list[str]:
    scalars = {name: _type(thing) for name, thing in things.items() if isinstance(thing, Value)}
    passed = [name if name in scalars else f"placeholder_map(address + {16 * n})" for n, name in enumerate(things)]
    # A constant grid would let the compiler assume the block's index.
    shape = f"grid=(blocks, 1, 1), block=({launch.block_threads}, 1, 1), smem={launch.shared_bytes}"
    shape += f", cluster=({launch.cluster}, 1, 1)" * (launch.cluster > 1)
    shape += f", min_blocks_per_mp={launch.schedule.resident}" * bool(launch.rings or launch.schedule.resident > 1)
    signature = ", ".join(
        f"{name}: {kind}" for name, kind in {"blocks": "Int32", "address": "Int64", **scalars}.items()
    )
    entry = ["@cute.jit", wrap(f"def entry({signature}):", 0), wrap(f"kernel({', '.join(passed)}).launch({shape})", 1)]
    # The assembler schedules mma.sync code better when the symbol has "cutlass" in it, so the suffix stays.
    symbol = f'kernel.set_name_prefix("{identifier(launch.name) or "kernel"}", keep_mangled_name=False)'
    examples = wrap(f"arguments = [{', '.join(f'{kind}(0)' for kind in ['Int32', 'Int64', *scalars.values()])}]", 0)
    return ["\n".join(entry), f"{symbol}\n{examples}"]
