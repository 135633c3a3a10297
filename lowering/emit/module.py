"""A whole emitted file: the helpers, a function for each role, the kernel, and an entry that only gets compiled."""

from dataclasses import dataclass

from turnout.dsl.dtypes import CARRIERS
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, each, walk
from turnout.lowering.emit.expressions import TYPES
from turnout.lowering.emit.prelude import prelude
from turnout.lowering.emit.roles import emit_role
from turnout.lowering.emit.writer import Names, comment, identifier, wrap
from turnout.lowering.launch import BUILT_IN, Launch
from turnout.lowering.machine import BLOCK, GROUP, SHARED_BASE, THREAD, Role, TensorMap, TmaLoad, TmaStore
from turnout.lowering.targets import REGISTER_FILE, WARPGROUP

PRODUCER_REGISTERS = 24  # the least that setmaxnreg allows


@dataclass(frozen=True)
class Emitted:
    source: str
    parameters: list[TensorMap | Value]


def register_split(launch: Launch) -> tuple[int, int] | None:
    """The registers that producer and compute threads trade their equal shares for, if that helps."""
    if not launch.rings or launch.groups < 2:
        return None
    pool = REGISTER_FILE // launch.block_threads // 8 * 8 * (launch.groups + 1)
    compute = (pool - PRODUCER_REGISTERS) // launch.groups // 8 * 8
    return pool - compute * launch.groups, compute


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
        taken = [names(v, "") for v in BUILT_IN if v in needs[role]] + [
            n for n, x in things.items() if x in needs[role]
        ]
        calls[role.name] = f"{role.name}({', '.join(taken)})"
        functions.append("\n".join(["@cute.jit", wrap(f"def {calls[role.name]}:", 0), *emit_role(launch, role, names)]))
    functions += [_kernel(launch, things, calls, names), *_entry(launch, things)]
    code = "\n\n\n".join(functions)
    heading = [comment(title), comment("Emitted by Turnout. Its launcher packs the parameters; `entry` is never run.")]
    return Emitted("\n".join(heading) + f"\n\n{prelude(code)}\n\n\n{code}\n", list(things.values()))


def _needs(launch: Launch, role: Role) -> dict[TensorMap | Value, None]:
    statements = list(walk(role.body))
    needs: list[TensorMap | Value] = [stmt.tensor_map for stmt in statements if isinstance(stmt, TmaLoad | TmaStore)]
    needs += [value for stmt in statements for value in stmt.reads] + [BLOCK, SHARED_BASE]
    if role.name == "compute":
        needs += [THREAD, GROUP] if launch.wgmma else [THREAD]
    elif launch.counter:
        needs.append(launch.counter)
    return dict.fromkeys(needs)


def _type(thing: TensorMap | Value) -> str:
    if isinstance(thing, TensorMap):
        return "cutlass.GridConstant[TensorMap]"
    return TYPES[CARRIERS.get(thing.dtype, thing.dtype)]


def _kernel(launch: Launch, things: dict[str, TensorMap | Value], calls: dict[str, str], names: Names) -> str:
    thread, group, block, base = (names(value, "") for value in (THREAD, GROUP, BLOCK, SHARED_BASE))
    kept = [name + ".get_ptr()" * isinstance(thing, TensorMap) for name, thing in things.items()]
    lines = [(1, f"keep({', '.join(kept)})")]
    carried = {name: x.dtype for name, x in things.items() if isinstance(x, Value) and x.dtype in CARRIERS}
    lines += [(1, f"{name} = {TYPES[dtype]}({name})") for name, dtype in carried.items()]
    lines += [
        (1, f"{base} = cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()"),
        (1, f"{block}, {thread} = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]"),
    ]
    if launch.wgmma:
        lines.append((1, f"{group} = cute.arch.make_warp_uniform({thread} // {WARPGROUP})"))
    if not launch.rings:
        lines.append((1, calls["compute"]))
    else:
        split = register_split(launch)
        sync = "sync_cluster()" if launch.cluster > 1 else "cute.arch.sync_threads()"
        lines.append((1, f"if {thread} == 0:"))
        lines += [(2, f"init_ring(barriers({base} + {r.offset}), {r.depth}, {r.readers})") for r in launch.rings]
        lines += [(2, "cute.arch.mbarrier_init_fence()"), (1, sync), (1, f"if {group} == 0:")]
        lines += [(2, f"cute.arch.setmaxregister_decrease({split[0]})")] if split else []
        lines += [(2, f"if {thread} == 0:"), (3, calls["produce"]), (1, "else:")]
        lines += [(2, f"cute.arch.setmaxregister_increase({split[1]})")] if split else []
        lines += [(2, calls["compute"].replace(f"({thread}, {group},", f"({thread} - {WARPGROUP}, {group} - 1,"))]
        if launch.cluster > 1:
            lines += [(1, "# No block may leave while a peer can still signal it."), (1, sync)]
    signature = ", ".join(f"{name}: {_type(thing)}" for name, thing in things.items())
    return "\n".join(
        ["@cute.kernel", wrap(f"def kernel({signature}):", 0), *(wrap(text, depth) for depth, text in lines)]
    )


def _entry(launch: Launch, things: dict[str, TensorMap | Value]) -> list[str]:
    scalars = {name: _type(thing) for name, thing in things.items() if isinstance(thing, Value)}
    passed = [name if name in scalars else f"placeholder_map(address + {16 * n})" for n, name in enumerate(things)]
    # A constant grid would let the compiler assume the block's index.
    shape = f"grid=(blocks, 1, 1), block=({launch.block_threads}, 1, 1), smem={launch.shared_bytes}"
    shape += f", cluster=({launch.cluster}, 1, 1)" * (launch.cluster > 1) + ", min_blocks_per_mp=1" * bool(launch.rings)
    signature = ", ".join(
        f"{name}: {kind}" for name, kind in {"blocks": "Int32", "address": "Int64", **scalars}.items()
    )
    entry = ["@cute.jit", wrap(f"def entry({signature}):", 0), wrap(f"kernel({', '.join(passed)}).launch({shape})", 1)]
    # The assembler schedules mma.sync code better when the symbol has "cutlass" in it, so the suffix stays.
    symbol = f'kernel.set_name_prefix("{identifier(launch.name) or "kernel"}", keep_mangled_name=False)'
    examples = wrap(f"arguments = [{', '.join(f'{kind}(0)' for kind in ['Int32', 'Int64', *scalars.values()])}]", 0)
    return ["\n".join(entry), f"{symbol}\n{examples}"]
