"""A kernel's signature and picks, in the form that the runtime reads from a manifest."""

from turnout.dsl.definition import Definition
from turnout.dsl.ir.host import HostProgram
from turnout.dsl.switches import Switch, spell
from turnout.runtime.manifest import Interface, Pick


def describe_interface(definition: Definition) -> Interface:
    signature = definition.signature
    picks = {name: _pick(definition, switch) for name, switch in signature.axes.items() if switch.pick}
    return Interface(definition.name, signature.parameters, signature.axes, signature.defaults, picks)


def _pick(definition: Definition, switch: Switch) -> Pick:
    body, answer = definition.pick(switch)
    if not isinstance(answer, dict):
        host = HostProgram(body, [answer])
        return Pick(host.steps, host.formula(answer))
    host = HostProgram(body, answer.values())
    return Pick(host.steps, conditions=[(spell(value), host.formula(holds)) for value, holds in answer.items()])
