"""The shipped kernels under other schedules."""

import dataclasses

import turnout as tn
from turnout._kernel import definition_of


def rescheduled(kernel, **changes):
    definition = definition_of(kernel)
    axes = list(definition.signature.axes)

    def schedule(arch, dtype, head_dim=None, mask=None):
        choice = {"dtype": dtype, "head_dim": head_dim, "mask": mask}
        return dataclasses.replace(definition.plan(arch, {axis: choice.get(axis) for axis in axes}), **changes)

    return tn.kernel(schedule=schedule)(definition.function)
