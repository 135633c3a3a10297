"""A whole emitted file: the helpers, a function for each role, the kernel, and an entry that only gets compiled."""

import re
from contextlib import nullcontext
from dataclasses import dataclass

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, each, walk
from turnout.lowering.analysis.register_budget import register_split
from turnout.lowering.emit.atomics import spell_draw
from turnout.lowering.emit.expressions import Expressions, converted
from turnout.lowering.emit.prelude import prelude
from turnout.lowering.emit.roles import emit_role
from turnout.lowering.emit.writer import Names, Writer, comment, identifier, wrap
from turnout.lowering.ir.accesses import TmaStore
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import TmaLoad
from turnout.lowering.ir.values import BLOCK, BUILT_IN, GROUP, IS_DEPENDENT, SHARED_BASE, THREAD, WARP_INDEX, TensorMap
from turnout.lowering.ir.work import Role
from turnout.lowering.layouts.shared_addresses import BASE_ALIGNMENT
from turnout.lowering.targets.limits import WARP, WARPGROUP

Parameter = TensorMap | Value


@dataclass(frozen=True)
class Emitted:
    source: str
    parameters: list[Parameter]


def emit(launch: Launch, title: str) -> Emitted:
    roles = each(Role, launch.body)
    needs = {role: _needs(launch, role) for role in roles}
    needed = {thing: None for role in roles for thing in needs[role]}
    needed |= dict.fromkeys(launch.first_draw.reads if launch.first_draw else ())
    parameters: list[Parameter] = [thing for thing in needed if isinstance(thing, TensorMap)]
    parameters += [stmt.target for stmt in each(Assign, launch.host) if stmt.target in needed]
    if launch.target.has("dependent_launch"):
        parameters.append(IS_DEPENDENT)
    names = Names()
    for thing in (*BUILT_IN, *parameters):
        names(thing, f"{thing.tensor.name}_map" if isinstance(thing, TensorMap) else thing.name)

    functions, calls = [], {}
    for role in roles:
        taken = [thing for thing in (*BUILT_IN, *parameters) if thing in needs[role]]
        calls[role] = f"{role.name}({', '.join(_argument(thing, role, names) for thing in taken)})"
        header = wrap(f"def {role.name}({', '.join(names[thing] for thing in taken)}):", 0)
        functions.append("\n".join(["@cute.jit", header, *emit_role(launch, role, names)]))
    functions += [_kernel(launch, parameters, calls, names), _entry(launch, parameters, names)]
    code = "\n\n\n".join(functions)
    title = re.sub(r"(?<=coding)(?=[:=])", " ", title)  # Python would read what follows as the file's encoding.
    heading = [comment(title), comment("Emitted by Turnout. Its launcher packs the parameters; `entry` is never run.")]
    return Emitted("\n".join(heading) + f"\n\n{prelude(code)}\n\n\n{code}\n", parameters)


def _needs(launch: Launch, role: Role) -> dict[Parameter, None]:
    """What a role may use of the kernel's parameters and indices, in order."""
    statements = list(walk(role.body))
    needs: list[Parameter] = [stmt.tensor_map for stmt in statements if isinstance(stmt, TmaLoad | TmaStore)]
    needs += [value for stmt in statements for value in stmt.reads]
    needs += [BLOCK, SHARED_BASE]
    if len(role.threads) > 1:
        needs.append(THREAD)
    if role.name == "compute" and launch.may_have_producer:
        needs.append(GROUP)
    return dict.fromkeys(needs)


def _argument(thing: Parameter, role: Role, names: Names) -> str:
    """Each role counts its own threads and warpgroups from 0."""
    firsts: dict[Parameter, int] = {THREAD: role.threads.start, GROUP: role.threads.start // WARPGROUP}
    return f"{names[thing]} - {firsts[thing]}" if firsts.get(thing) else names[thing]


def _type(parameter: Parameter) -> str:
    return "cutlass.GridConstant[TensorMap]" if isinstance(parameter, TensorMap) else parameter.dtype.carrier.cute


def _kernel(launch: Launch, parameters: list[Parameter], calls: dict[Role, str], names: Names) -> str:
    out = Writer(names)
    thread, block = names[THREAD], names[BLOCK]
    kept = [f"{names[thing]}.get_ptr()" if isinstance(thing, TensorMap) else names[thing] for thing in parameters]
    out.line(f"keep({', '.join(kept)})")
    for value in parameters:
        if isinstance(value, Value) and value.dtype.carrier is not value.dtype:
            out.line(f"{names[value]} = {converted(names[value], value.dtype)}")
    out.line(f"{names[SHARED_BASE]} = cute.arch.get_dyn_smem(Uint8, alignment={BASE_ALIGNMENT}).toint()")
    out.line(f"{block}, {thread} = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]")
    if launch.first_draw:  # The launch before may still be drawing from the same counter.
        _await_earlier_launch(launch, out)
        out.line(spell_draw(launch.first_draw, Expressions(names)))
    if launch.may_have_producer:
        out.line(f"{names[GROUP]} = cute.arch.make_warp_uniform({thread} // {WARPGROUP})")
    if launch.schedule.blocks > 1:
        out.line(f"{thread} += umod({block}, {launch.schedule.blocks}) * {launch.schedule.threads}")
        out.line("await_cluster_start()")
    if launch.pipelines:
        _set_up_pipelines(launch, [thing for thing in parameters if isinstance(thing, TensorMap)], out)
    if not launch.first_draw:
        _await_earlier_launch(launch, out)
    if launch.pipelines:
        _send_to_roles(launch, calls, out)
    else:
        out.line(calls[launch.compute])
    signature = ", ".join(f"{names[parameter]}: {_type(parameter)}" for parameter in parameters)
    return "\n".join(["@cute.kernel", wrap(f"def kernel({signature}):", 0), *out.lines])


def _await_earlier_launch(launch: Launch, out: Writer) -> None:
    """Every thread passes here before it touches global memory. What comes before may overlap the launch before."""
    if launch.target.has("dependent_launch"):
        out.line(f"await_earlier_launch({out.names[IS_DEPENDENT]})")


def _set_up_pipelines(launch: Launch, maps: list[TensorMap], out: Writer) -> None:
    names = out.names
    if any(len(role.threads) > 1 for role in each(Role, launch.body) if role is not launch.compute):
        out.line(f"{names[WARP_INDEX]} = cute.arch.make_warp_uniform({names[THREAD]} // {WARP})")
    with out.block(f"if {names[THREAD]} == 0"):
        if maps:
            out.line(f"prefetch_maps({', '.join(names[tensor_map] for tensor_map in maps)})")
        for pipeline in launch.pipelines:
            barriers = f"barriers({names[SHARED_BASE]} + {pipeline.offset})"
            out.line(f"init_pipeline({barriers}, {pipeline.depth}, {pipeline.writers}, {pipeline.readers})")
        out.line("cute.arch.mbarrier_init_fence()")
    out.line("sync_cluster()" if launch.cluster > 1 else "cute.arch.sync_threads()")


def _send_to_roles(launch: Launch, calls: dict[Role, str], out: Writer) -> None:
    names, split = out.names, register_split(launch)
    producers = [role for role in calls if role is not launch.compute]
    with out.block(f"if {names[GROUP]} == 0"):
        if split:
            out.line(f"cute.arch.setmaxregister_decrease({split.producer})")
        for role in producers:
            test = _selects(role.threads, names)
            with out.block(f"if {test}") if test else nullcontext():
                out.line(calls[role])
    with out.block("else"):
        if split:
            out.line(f"cute.arch.setmaxregister_increase({split.compute})")
        out.line(calls[launch.compute])
    if launch.cluster > 1:
        out.line("# No block may leave while a peer can still signal it.")
        out.line("sync_cluster()")


def _selects(threads: range, names: Names) -> str | None:
    """The test for a role that takes the first thread of the producer's warpgroup, or its first or last warps."""
    if len(threads) == 1:
        return f"{names[THREAD]} == 0"
    if threads.start:
        return f"{names[WARP_INDEX]} >= {threads.start // WARP}"
    return f"{names[WARP_INDEX]} < {threads.stop // WARP}" if threads.stop < WARPGROUP else None


def _entry(launch: Launch, parameters: list[Parameter], names: Names) -> str:
    """The function that CuTe compiles, and the made-up arguments that it is compiled for."""
    # A constant grid would let the compiler assume the block's index.
    types = {"blocks": "Int32", "address": "Int64"}
    passed = []
    for n, parameter in enumerate(parameters):
        if isinstance(parameter, TensorMap):
            passed.append(f"placeholder_map(address + {16 * n})")
        else:
            passed.append(names[parameter])
            types[names[parameter]] = _type(parameter)
    options = ["grid=(blocks, 1, 1)", f"block=({launch.block_threads}, 1, 1)", f"smem={launch.shared_bytes}"]
    if launch.cluster > 1:
        options.append(f"cluster=({launch.cluster}, 1, 1)")
    if launch.pipelines or launch.schedule.resident > 1:
        options.append(f"min_blocks_per_mp={launch.schedule.resident}")
    lines = [
        "@cute.jit",
        wrap(f"def entry({', '.join(f'{name}: {kind}' for name, kind in types.items())}):", 0),
        wrap(f"kernel({', '.join(passed)}).launch({', '.join(options)})", 1),
        "\n",
        # The assembler schedules mma.sync code better when the symbol has "cutlass" in it, so the suffix stays.
        f'kernel.set_name_prefix("{identifier(launch.name) or "kernel"}", keep_mangled_name=False)',
        wrap(f"arguments = [{', '.join(f'{kind}(0)' for kind in types.values())}]", 0),
    ]
    return "\n".join(lines)
