"""The dispatch that is a kernel's own: a function for each axis's pick, and the switch from axes to a variant."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import ScalarType
from turnout.dsl.dtypes import DType, boolean
from turnout.dsl.errors import VariantError
from turnout.dsl.labels import label
from turnout.dsl.switches import spell, spell_all
from turnout.runtime.arguments import pick_for
from turnout.runtime.manifest import Pick, Variant
from turnout.tools.export.api import Api, Axis
from turnout.tools.export.arithmetic import FROM_THE_LIBRARY, Body, Expression, constant
from turnout.tools.export.tables import branch_constant
from turnout.tools.export.text import Names, comment, folded, indented, integer, literal

Lines = list[str]
GUARD_WIDTH = 88  # That leaves room for the switches that it lies in.


def arguments_of(api: Api) -> dict[str, tuple[str, DType | None]]:
    """As a `Body` takes them."""
    return {
        name: (each.index, each.parameter.dtype if isinstance(each.parameter, ScalarType) else None)
        for name, each in api.arguments.items()
    }


class _Variables:
    """A local variable for the branch and for each axis, which is declared only if it is read."""

    def __init__(self, api: Api, axes: str) -> None:
        self.api, self.axes = api, axes
        names = Names(["call", "axes", "arch", *FROM_THE_LIBRARY])
        self.names = {"arch": "arch"} | {name: names.for_users(name) for name in api.axes}
        self.read: set[str] = set()

    def values(self, axis: str) -> Sequence[object]:
        return list(Branch) if axis == "arch" else self.api.axes[axis].switch.values

    def name(self, axis: str) -> str:
        self.read.add(axis)
        return self.names[axis]

    def written(self, axis: str, value: object) -> str:
        if isinstance(value, Branch):
            return branch_constant(value)
        assert isinstance(value, int | str | DType)
        return self.api.axes[axis].written(value)

    def is_flag(self, axis: str) -> bool:
        return all(isinstance(value, bool) for value in self.values(axis))

    def test(self, axis: str, value: object, equal: bool = True) -> str:
        if self.is_flag(axis) or (value is False and self.written(axis, value) == "false"):
            return self.name(axis) if value == equal else f"!{self.name(axis)}"
        return f"{self.name(axis)} {'==' if equal else '!='} {self.written(axis, value)}"

    def declarations(self) -> Lines:
        return [
            f"const int64_t {self.names[name]} = {self.axes}[{axis.index}];"
            for name, axis in self.api.axes.items()
            if name in self.read
        ]


def _guarded(tests: list[str], body: Lines) -> Lines:
    """The body, if any of the tests holds."""
    if len(body) == 1 and len(line := f"if ({' || '.join(tests)}) {body[0]}") <= GUARD_WIDTH:
        return [line]
    return [*folded("if (", tests, ") {", " || ", width=GUARD_WIDTH), *indented(body), "}"]


def pick_function(api: Api, name: str, function: str) -> str:
    """A manifest has a case for each combination of the axes that a pick sees. Here those that are alike are one."""
    axis, cases = api.axes[name], api.interface.picks[name]
    variables = _Variables(api, "call->axes")
    seen = list(dict.fromkeys(each for case in cases for each in case.when))
    bodies: dict[str, Lines] = {}  # Most cases are alike, but for their `when`.
    by_axes: dict[frozenset[tuple[str, str]], list[Pick]] = {}
    for each in cases:
        by_axes.setdefault(_spelled(each.when), []).append(each)

    def tree(known: Mapping[str, object], left: list[str]) -> Lines:
        if not left:
            branch = known.get("arch", Branch.sm90)
            assert isinstance(branch, Branch)
            others = {each: value for each, value in known.items() if each != "arch"}
            case = pick_for(axis.switch, by_axes.get(_spelled(others), []), branch, others)
            key = repr((case.steps, case.answer, case.conditions))
            if key not in bodies:
                bodies[key] = _pick_body(api, axis, case, variables.names.values())
            return bodies[key]
        first, *later = left
        alike: dict[tuple[str, ...], list[object]] = {}
        for value in variables.values(first):
            alike.setdefault(tuple(tree({**known, first: value}, later)), []).append(value)
        *special, (usual, _) = sorted(alike.items(), key=lambda group: (len(group[1]), len(group[0])))
        guarded = (_guarded([variables.test(first, v) for v in values], list(body)) for body, values in special)
        return [*itertools.chain(*guarded), *usual]

    body = tree({}, seen)
    start = ["const int arch = call->branch;"] if "arch" in variables.read else []
    start += variables.declarations()
    if not any("(call" in line or "call->" in line for line in (*start, *body)):
        start.append("(void)call;")
    return "\n".join([f"static int64_t {function}(tn_call *call) {{", *indented([*start, *body]), "}"])


def _spelled(values: Mapping[str, object]) -> frozenset[tuple[str, str]]:
    """The axes' values, without the branch."""
    return frozenset((axis, spell(value)) for axis, value in values.items() if axis != "arch")


def _pick_body(api: Api, axis: Axis, case: Pick, reserved: Iterable[str]) -> Lines:
    switch = axis.switch
    formulas = [case.answer] if case.conditions is None else list(dict(case.conditions).values())
    body = Body(arguments_of(api), case.steps, formulas, "tn_refuse_pick", reserved)

    def selecting(answer: object) -> str:
        """The statement for an answer that is known by now."""
        try:
            return f"return {axis.written(switch.select(answer))};"
        except VariantError as error:
            return f"return tn_no_value(call, {literal(str(error))});"

    def first_that_holds(choices: list[tuple[Expression, str]], otherwise: str) -> None:
        for holds, statement in choices:
            if holds.text == "true":
                otherwise = statement
                break
            if holds.text != "false":
                body.add(_guarded([_as_condition(holds)], [statement]), holds)
        body.add([otherwise])

    if case.conditions is not None:
        conditions = dict(case.conditions)
        choices = [(body.settled(holds), selecting({value: True})) for value, holds in conditions.items()]
        first_that_holds(choices, selecting(dict.fromkeys(conditions, False)))
        return body.lines()

    answer = body.settled(case.answer, "answer")
    if answer.dtype is boolean and (selecting(False), selecting(True)) == ("return false;", "return true;"):
        body.add([f"return {answer.text};"], answer)
    elif answer.dtype is boolean or all(isinstance(value, bool) for value in switch.values):
        first_that_holds([(answer, selecting(True))], selecting(False))
    else:
        answer = answer if answer.text.isidentifier() else body.variable(answer, "answer")
        body.add(_selection_by_number(axis, answer), answer)
    return body.lines()


def _as_condition(holds: Expression) -> str:
    return holds.text if holds.dtype is boolean else f"{holds.operand} != 0"


def _selection_by_number(axis: Axis, answer: Expression) -> Lines:
    """The least value that holds the answer, or on an exact axis the one that equals it."""
    switch, is_float = axis.switch, answer.dtype.kind == "float"
    if switch.exact:
        numbers = {axis.numbers[spell(value)]: value for value in switch.values if not is_float}
        tests = {f"== {integer(n)}": value for n, value in numbers.items() if switch.find(n) is not None}
        before, after = f"axis {switch.name} has no value ", f": its values are {spell_all(switch.values)}"
        if is_float:
            before, after = f"{before}np.{answer.dtype.long_name}(", f"){after}"
    else:
        sizes = sorted(value for value in switch.values if type(value) is int)
        tests = {f"<= {constant(size, answer.dtype)}": size for size in sizes}
        before, after = f"axis {switch.name} has no value that holds ", f": it has {spell_all(switch.values)}"
    refusal = f"return tn_no_value_for_{'float' if is_float else 'integer'}("
    return [
        *(f"if ({answer.text} {test}) return {axis.written(value)};" for test, value in tests.items()),
        *folded(refusal, ["call", literal(before), answer.text, literal(after)], ");"),
    ]


def switch_function(api: Api, variants: Sequence[Variant]) -> str:
    """From a branch and a value of each axis to the variant's row, with a `switch` where the variants differ."""
    variables = _Variables(api, "axes")

    def tree(rows: list[int], left: list[str]) -> Lines:
        lacking = []  # tests for values that none of these variants has
        for at, axis in enumerate(left):
            groups: dict[str, tuple[object, list[int]]] = {}
            for row in rows:
                value = variants[row].arch if axis == "arch" else variants[row].choice[axis]
                groups.setdefault(spell(value), (value, []))[1].append(row)
            if len(groups) > 1:
                rest = fork(axis, [(value, tree(own, left[at + 1 :])) for value, own in groups.values()])
                break
            if len(variables.values(axis)) > 1:
                lacking.append(variables.test(axis, value, equal=False))
        else:
            (row,) = rows
            rest = [f"return {row}; {_short_comment(label(variants[row].arch, variants[row].choice, switches))}"]
        return [*(_guarded(lacking, ["return TN_NONE;"]) if lacking else []), *rest]

    def fork(axis: str, bodies: list[tuple[object, Lines]]) -> Lines:
        if variables.is_flag(axis):
            return [f"if ({variables.name(axis)}) {{", *indented(dict(bodies)[True]), "}", *dict(bodies)[False]]
        lines = [f"switch ({variables.name(axis)}) {{"]
        for value, body in bodies:
            lines += [f"case {variables.written(axis, value)}:", *indented(body)]
        return [*lines, "default:", *indented(["return TN_NONE;"]), "}"]

    switches = api.interface.axes
    body = tree(list(range(len(variants))), ["arch", *api.axes])
    start = variables.declarations() or ["(void)axes;"]
    title = comment("The row of `tn_variants` that was built for just these values, or TN_NONE.")
    return "\n".join([title, "static int tn_switch(int arch, const int64_t *axes) {", *indented([*start, *body]), "}"])


def _short_comment(text: str) -> str:
    """On one line, however long."""
    return comment(f" {text}".replace("\n", " ")).replace("/*  ", "/* ", 1)
