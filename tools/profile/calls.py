"""Profiles the launches of one kernel's calls, and computes those results that are needed or quick."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.source_lines import source_lines
from turnout.runtime.launcher import Prepared
from turnout.sim.machine.meter import SECTOR
from turnout.tools.profile import outputs
from turnout.tools.profile.cards import Card
from turnout.tools.profile.device import Launched
from turnout.tools.profile.launch import LaunchProfile, Profiling
from turnout.tools.profile.sample.sampling import Packed
from turnout.tools.profile.survey.amounts import EFFORT
from turnout.tools.profile.survey.in_step import can_go_in_step, survey_in_step
from turnout.tools.profile.survey.one_by_one import survey_one_by_one
from turnout.tools.profile.survey.steering import steering, tensors_read
from turnout.tools.profile.survey.work import Work

_MOST_STEERING_BYTES = 1 << 22  # A launch that more than these steer is profiled anew each time.


@dataclasses.dataclass(frozen=True)
class Options:
    card: Card
    in_full: Collection[str]  # kernels' names, in lower case
    skipped: Collection[str]  # those whose integers steer nothing, by the user's word
    lines: bool


class Calls:
    """The calls of one kernel that have the same sizes and scalars. `results` names its `tn.Out` tensors."""

    def __init__(self, prepared: Prepared, program: ir.Program, results: Collection[str], options: Options) -> None:
        self.prepared, self._program, self._results, self._options = prepared, program, results, options
        self._launches = ir.each(ir.Tiles, program.body)
        self._steering = [tensors_read(steering(each.body, with_coordinates=True)) for each in self._launches]
        self._seen: dict[object, tuple[LaunchProfile, float]] = {}

    @property
    def steered_by(self) -> set[str]:
        return set().union(*self._steering)

    def launch(self, launched: Launched, call: outputs.PutOff) -> LaunchProfile:
        number, tensors = self.prepared.loaded.functions.index(launched.function), call.tensors
        work = Work(self._program, self._launches[number], self.prepared.call)
        is_asked_for = self._program.name.lower() in self._options.in_full
        integers_matter = self._program.name.lower() not in self._options.skipped
        is_needed = is_asked_for or outputs.needed(self._launches, tensors, self._results, integers_matter)[number]

        computed, key = None, self._likeness(number, tensors)
        if key in self._seen:
            profile, effort = self._seen[key]
        else:
            in_step = can_go_in_step(work)
            survey = survey_in_step(work, tensors) if in_step else survey_one_by_one(work, tensors, is_needed)
            found = Profiling(self._packed(number, launched, call), work, survey, tensors, self._options.card)
            profile = self._profile(number, found)
            computed = survey.results
            effort = float(survey.amounts[EFFORT].sum()) if computed is None else 0
            if key is not None:
                self._seen[key] = profile, effort

        # After a launch that was put off, the call's working memory holds nothing to compute from.
        profile = dataclasses.replace(profile, ran_in_full=is_needed or (effort <= outputs.QUICK and not call.launches))
        if not profile.ran_in_full:
            stored = ir.stored_tensors(self._launches[number].body)
            call.add(work, profile, effort, [tensor for tensor in stored if tensor.name in self._results])
        elif computed is None:
            if effort > outputs.SLOW and not is_asked_for:
                self._warn_of_wait(number, tensors)
            work.run_in_full(tensors)
        else:
            for name, values in computed.items():
                tensors[name][...] = values
        return profile

    def _warn_of_wait(self, number: int, tensors: Mapping[str, Array]) -> None:
        name = self._program.name
        if outputs.needed(self._launches, tensors, self._results, integers_matter=False)[number]:
            reason = "it steers a later launch"
        else:
            reason = f"its integers may steer a later one. If zeros will do for them, pass --skip {name}"
        warnings.warn(f"a launch of {name} is being computed in full, which may take minutes: {reason}", stacklevel=1)

    def _packed(self, number: int, launched: Launched, call: outputs.PutOff) -> Packed:
        function, blocks, parameters, memory = launched
        described = self.prepared.loaded.variant.launches[number]
        return Packed(function.kernel, function.code, described, blocks, parameters, memory, _skews(call.owners or {}))

    def _profile(self, number: int, found: Profiling) -> LaunchProfile:
        profile = found.figures(self._program.name, self._program.label, self._launches[number].source)
        if self._options.lines:
            profile.lines = found.lines(partial(self._lines_of_ptx, number))
        return profile

    def _lines_of_ptx(self, number: int) -> Mapping[int, str]:
        loaded = self.prepared.loaded
        _, emitted = lower_variant(self._program, loaded.variant.choice).launches[number]
        return source_lines(emitted.source, self._program.arch, loaded.codes[number].ptx)

    def _likeness(self, number: int, tensors: Mapping[str, Array]) -> object:
        """What is the same for two launches that have the same profile, as those of a model's layers do."""
        steered_by = [tensors[name] for name in sorted(self._steering[number])]
        if sum(tensor.nbytes for tensor in steered_by) > _MOST_STEERING_BYTES:
            return None
        addresses = [tensor.ctypes.data for tensor in tensors.values() if tensor.size]
        aliases = [addresses.index(address) for address in addresses]
        return number, *aliases, *(tensor.tobytes() for tensor in steered_by)


def _skews(tensors: Mapping[str, Any]) -> dict[range, int]:
    """NumPy's allocations start on 16 bytes. Those of torch start on a sector, as a card's do."""
    skews = {}
    for tensor in tensors.values():
        while isinstance(tensor, np.ndarray) and isinstance(tensor.base, np.ndarray):
            tensor = tensor.base
        if isinstance(tensor, np.ndarray) and tensor.flags.owndata and tensor.ctypes.data % SECTOR:
            skews[range(tensor.ctypes.data, tensor.ctypes.data + tensor.nbytes)] = tensor.ctypes.data % SECTOR
    return skews
