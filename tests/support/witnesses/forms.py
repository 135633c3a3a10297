"""Names the forms of matrix, copy, barrier, atomic and special-function instruction that some PTX holds.

Triton's PTX and ours are read by the same rules, so their forms can be compared. Most forms are just an opcode. A
`wgmma` or a TMA copy has several, one for each choice that it makes, since the choices do not depend on each other.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from turnout.sim import ptx
from turnout.sim.machine.registers import integer

FOLLOWED = re.compile(
    r"^(mma|wgmma|ldmatrix|stmatrix|movmatrix|cp|mbarrier|fence|setmaxnreg|mapa|atom|red|barrier\.cluster|bar\.arrive)\b"
    r"|^(ld|st)\..*(acquire|release)|shared::cluster|e4m3|e5m2|approx|f32x2|^(add|sub|fma)\..*f32\.b?f16"
)
# These are compulsory, or spell out a default, or only hint to a cache.
IDLE_MODIFIERS = {"sync", "aligned", "tile", "L2::128B"}
ATOMIC_DEFAULTS = {"relaxed", "gpu"}
DESCRIPTOR_SWIZZLES = (0, 128, 64, 32)  # by the value of a matrix descriptor's top two bits


class MapMode(NamedTuple):
    """What a tensor map decides about a TMA copy, which the instruction does not say."""

    dtype: str
    swizzle: int
    ragged: bool  # Its addresses wrap at 2^64.


def forms_of(text, maps):
    """`maps` has the mode of each parameter that is a tensor map, by its position."""
    entry = ptx.parse(text, re.search(r"\.entry\s+(\w+)", text)[1])
    parameters = [variable.name for variable in entry.variables if variable.space == "param"]
    modes = {parameters[position]: mode for position, mode in maps.items()}
    origins = Origins(entry.statements)

    forms = set()
    for statement in entry.statements:
        if statement.opcode.startswith("wgmma.mma_async"):
            forms.update(_wgmma_forms(statement, origins))
        elif ".bulk.tensor." in statement.opcode:
            forms.update(_tma_forms(statement, origins, modes))
        elif statement.opcode.startswith(("cp.async.ca", "cp.async.cg")):
            forms.update(_cp_async_forms(statement))
        elif FOLLOWED.search(statement.opcode):
            forms.add(_plain_opcode(statement))
        forms.update(operand for operand in statement.operands if "%cluster" in operand)
    return forms


class Origins:
    """Follows a register back to the literals and symbols that it is built from.

    CuTe splits a matrix descriptor into halves and joins them again. Only the upper half is followed, since the
    swizzle is there.
    """

    PASSES_ON = ("mov.", "add.s64", "or.b64", "cvta.", "setp.ne.")

    def __init__(self, statements):
        self._writers = defaultdict(list)
        for statement in statements:
            if statement.operands:
                self._writers[_last_register(statement.operands[0])].append(statement)

    def of(self, operand, reader):
        """A literal comes as an integer. A symbol, or a register that is computed in some other way, as its name."""
        literal = integer(operand)
        if literal is not None:
            return [literal]
        if operand.startswith("{"):
            return [literal << 32 for literal in _literals(self.of(_last_register(operand), reader))]

        # Inline PTX reuses its names, so the nearest writer is the one that counts.
        earlier = [writer for writer in self._writers[operand] if writer.number < reader.number]
        if not earlier or not earlier[-1].opcode.startswith(self.PASSES_ON):
            return [operand]
        writer = earlier[-1]
        origins = [origin for source in writer.operands[1:] for origin in self.of(source, writer)]
        if writer.operands[0].startswith("{"):
            return [literal >> 32 for literal in _literals(origins)]
        return origins


def _last_register(operand):
    return operand.strip("{}").split(",")[-1].strip()


def _literals(origins):
    return [origin for origin in origins if isinstance(origin, int)]


def _plain_opcode(statement):
    name, *words = statement.opcode.replace("shared::cta", "shared").split(".")
    if name in ("atom", "red", "ld", "st"):  # Compilers differ on whether the space or the order comes first.
        words = sorted((word for word in words if word not in ATOMIC_DEFAULTS), key=lambda word: word != "global")
    return ".".join([name, *(word for word in words if word not in IDLE_MODIFIERS)])


def _cp_async_forms(statement):
    yield f"{_plain_opcode(statement)}, {integer(statement.operands[2])} bytes"
    for limit in statement.operands[3:]:
        is_predicate = any(scope.register_type(limit) == "pred" for scope in statement.scope.outwards())
        yield f"cp.async, zero fill by {'predicate' if is_predicate else 'source size'}"


def _wgmma_forms(statement, origins):
    _, _, shape, *types = _plain_opcode(statement).split(".")
    _, a, b, scale_d, *options = statement.operands
    signs, transposes = options[:2], options[2:]  # Integers have neither.
    n, k = re.fullmatch(r"m64n(\d+)k(\d+)", shape).groups()
    yield f"wgmma.{'.'.join(types)}"
    yield f"wgmma, n{n}"

    # The flags are the last operands. A has none if it is in registers, and 8-bit operands have none at all.
    a_major, b_major = ("MN" if flag == "1" else "K" for flag in ["0", "0", *transposes][-2:])
    if a.startswith("{"):
        yield f"wgmma k{k}, A in registers"
    else:
        yield f"wgmma k{k}, A {a_major}-major, swizzle {_descriptor_swizzle(origins.of(a, statement))}"
    yield f"wgmma k{k}, B {b_major}-major, swizzle {_descriptor_swizzle(origins.of(b, statement))}"

    flags = origins.of(scale_d, statement)
    if flags == _literals(flags):
        yield f"wgmma, scale-d {'on' if any(flags) else 'off'}"
    else:
        yield "wgmma, scale-d at run time"
    if any(sign != "1" for sign in signs):
        yield "wgmma, negated"


def _descriptor_swizzle(origins):
    """One literal holds the descriptor's upper half. The rest of its origins make the address."""
    (fields,) = [literal % 2**64 for literal in _literals(origins) if abs(literal) >= 2**32]
    return DESCRIPTOR_SWIZZLES[fields >> 62]


def _tma_forms(statement, origins, modes):
    head, tail = statement.opcode.split(".bulk.tensor.")
    rank, target, _source, *modifiers = tail.split(".")
    if target != "global":
        kind, map_operand = "TMA load", statement.operands[1]
        yield f"TMA load, into {target}"
    else:
        kind, map_operand = "TMA reduction" if "reduce" in head else "TMA store", statement.operands[0]
    yield f"{kind}, {rank}"
    for modifier in set(modifiers) - IDLE_MODIFIERS - {"mbarrier::complete_tx::bytes", "bulk_group"}:
        yield f"{kind}, {modifier}"

    (mode,) = [modes[origin] for origin in origins.of(map_operand.lstrip("["), statement) if origin in modes]
    yield f"{kind}, {mode.dtype}"
    yield f"{kind}, swizzle {mode.swizzle}"
    if mode.ragged:
        yield f"{kind}, ragged"
