"""Our spelling for what people are used to from Triton, NumPy and torch, to give in place of Python's own error."""

import re

_TILES = "A kernel's work items are the coordinates of `for i, j in tn.tiles(m, n):`"
_VIEWS = "Index the tensor, as in `x.tiled(64, 64)[i, j]` or `x[rows, k * 64 : k * 64 + 64]`"
_METHOD = "It is a method of the tile, as in `t.{}`"
_BY_CAS = (
    "Repeat `tn.atomic_cas(view, old, old {} t)` in a `tn.while_loop`, with what it gave as the next `old`, "
    "until it gives `old` back"
)
_STEP = "Count the trips and multiply, as in `for j in tn.loop(tn.cdiv(n, step))` with `j * step`"
_LOAD_IT = "a view only says where data lies, and has no {}. Read it with tn.load, as in `tn.load(x.tiled(64)[i])`"
_A_VIEW = "'(?:View|In|Out|InOut|Tiling)'"
_TORCH_CASTS = {"float": "f32", "half": "f16", "bfloat16": "bf16", "int": "i32", "long": "i64", "bool": "boolean"}

NAMES = {
    "program_id": _TILES,
    "num_programs": _TILES,
    "arange": f"For coordinates, write `(i,) = tn.indices(n)`. A load or a store needs none. {_VIEWS}",
    "make_block_ptr": _VIEWS,
    "make_tensor_descriptor": f"The compiler uses TMA where it can. {_VIEWS}",
    "advance": _VIEWS,
    "dot": "Write `acc += a @ b`",
    "trans": "Write `t.T`",
    "range": "Write `tn.loop(n)`; the schedule's depth takes the place of num_stages",
    "static_range": "Python's own `range` unrolls",
    "constexpr": "Python's own values are static; for one that callers choose, use a tn.Switch",
    "static_assert": "Write `tn.require(condition, message)`",
    "multiple_of": "Write `tn.require(n % 16 == 0, message)`",
    "join": "Write `tn.stack([a, b], -1)`",
    "split": "Write `t[..., 0]` and `t[..., 1]`",
    "interleave": "Write `tn.stack([a, b], -1).reshape(rows, -1)`",
    "cat": "Write `tn.concatenate([a, b])`",
    "gather": "Index the tile, as in `t[indices]`",
    "flip": "Write `t[::-1]`",
    "expand_dims": "Write `t[:, None]`",
    "associative_scan": "Write `tn.scan(combine, t, axis)`",
    "atomic_xchg": "Write `tn.atomic_exchange(view, t)`",
    **{f"atomic_{name}": _BY_CAS.format(symbol) for name, symbol in (("or", "|"), ("and", "&"), ("xor", "^"))},
    "randint": "Write `tn.random_bits(seed, counters)`",
    "umulhi": "Write `tn.mulhi(a, b)`",
    "device_print": "Write `tn.print(...)`",
    "debug_barrier": "The compiler places the barriers",
    "abs": "Write Python's `abs(t)`",
    "cast": _METHOD.format("to(tn.f32)"),
    "bitcast": _METHOD.format("bitcast(tn.i32)"),
    "reshape": _METHOD.format("reshape(8, -1)"),
    "permute": _METHOD.format("permute(1, 0, 2)"),
    **{name: _METHOD.format(f"{name}(axis)") for name in ("sum", "max", "min", "argmax", "argmin", "any", "all")},
    **{f"float{bits}": f"Write `tn.f{bits}`" for bits in (16, 32)},
    **{f"int{bits}": f"Write `tn.i{bits}`" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"Write `tn.u{bits}`" for bits in (8, 32)},
    "bfloat16": "Write `tn.bf16`",
}
METHODS = {
    "mean": "Write `t.sum(axis) / n`, where `n` counts the elements that are not past an edge",
    "flatten": "Write `t.reshape(-1)`",
    "ravel": "Write `t.reshape(-1)`",
    "abs": NAMES["abs"],
    "astype": "Write `t.to(tn.f32)`",
    **{name: f"Write `t.to(tn.{ours})`" for name, ours in _TORCH_CASTS.items()},
    **{name: f"Write `tn.{name}(t)`" for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid")},
    "clamp": "Write `tn.clamp(t, low, high)`",
    "transpose": NAMES["trans"],
    "unsqueeze": NAMES["expand_dims"],
    "view": "Write `t.reshape(...)`",
}
TOO_MANY_ARGUMENTS = {
    "loop": f"tn.loop takes no step. {_STEP}",
    "indices": "tn.indices takes one shape, and counts from 0. Write `(i,) = tn.indices(n)` and add the start, "
    "or `rows, columns = tn.indices((m, n))`",
}
KEYWORDS = {
    "dim": "Write `axis=`",
    "step": _STEP,
    "mask": "A view has edges of its own, so it needs no mask: past them a load gives `fill=` and a store is dropped. "
    "For other edges, slice the view, or index it by `tn.where(wanted, index, -1)`",
    "other": "What a load gives past an edge is `fill=`",
    "boundary_check": "Every access is checked against its view's edges",
    "keep_dims": "A reduction always keeps its axis",
    "keepdims": "A reduction always keeps its axis",
    "bitcast": "Write `t.bitcast(dtype)`",
    "input_precision": 'Write `tn.matmul(a, b, precision="tf32")`',
    "sem": "An atomic on one element acquires and releases, and one on a tile is relaxed",
}


def our_spelling(fault: Exception, line: str) -> str | None:
    """Advice, if an exception that a line of a kernel raised comes from a habit."""
    if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(fault)):
        return f"there is no `{keyword[1]}=` here. {KEYWORDS[keyword[1]]}" if keyword[1] in KEYWORDS else None
    overfed = re.match(r"(\w+)\(\) takes .* positional arguments? but", str(fault))
    if overfed and re.search(rf"\b(tn|turnout)\.{overfed[1]}\(", line):  # A user's helper may have the same name.
        return TOO_MANY_ARGUMENTS.get(overfed[1])
    if re.match(rf"(unsupported|bad) operand type.*{_A_VIEW}|.* not supported between .*{_A_VIEW}", str(fault)):
        return _LOAD_IT.format("arithmetic")
    if re.match("operand '(Tile|Var)' does not support ufuncs", str(fault)):
        return "NumPy cannot compute with a tile, which is known only at run time. Use tn's function, as in `tn.log(t)`"
    lacking = fault.name if isinstance(fault, AttributeError | NameError) else None
    if lacking in METHODS and re.match("'(Tile|Var)' object", str(fault)):
        return f"a tile has no `.{lacking}`. {METHODS[lacking]}"
    if lacking in ("to", "sum", "max", "min", *METHODS) and re.match(f"{_A_VIEW} object", str(fault)):
        return _LOAD_IT.format(f"`.{lacking}`")
    if lacking in NAMES and (isinstance(fault, NameError) or str(fault).startswith("module 'turnout' ")):
        is_ours = isinstance(fault, AttributeError) or lacking in ("program_id", "num_programs", "arange")
        return f"Turnout has no `{lacking}`. {NAMES[lacking]}" if is_ours else None
    called = re.search(r"\btl\.(\w+)", line)
    if called and (lacking == "tl" or "triton" in str(fault).lower()):
        return f"`{called[0]}` is Triton's. {NAMES.get(called[1], f'Try `tn.{called[1]}`')}"
    return None
