"""The shipped kernels under other schedules."""

import dataclasses
import inspect

import turnout as tn
from turnout._kernel import definition_of


def rescheduled(kernel, **changes):
    definition = definition_of(kernel)
    axes = definition.signature.axes

    def schedule(arch, **choice):
        return dataclasses.replace(definition.plan(arch, choice), **changes)

    keyword = inspect.Parameter.KEYWORD_ONLY
    schedule.__signature__ = inspect.Signature([inspect.Parameter(name, keyword) for name in ("arch", *axes)])
    return tn.kernel(schedule=schedule)(definition.function)
