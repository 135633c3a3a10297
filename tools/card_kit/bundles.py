"""The compiled code in a kit: a bundle for the tests and benchmarks, some of it exported, and schedules to try."""

import contextlib
import itertools
from pathlib import Path

from on_card import exported
from on_card import variants as tested

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.errors import ArgumentError
from turnout.dsl.switches import spell
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.tools.bench.catalogue import from_source, matching, variants_taken
from turnout.tools.bench.hooked import with_alibi
from turnout.tools.bench.scale import HOLLOW, SMALL
from turnout.tools.card_kit.options import with_option
from turnout.tools.card_kit.rivals import Rival, Schedules, rivals_of
from turnout.tools.cli import measured
from turnout.tools.cli.measured import MEASURED, Sets
from turnout.tools.cli.targets import where_defined
from turnout.tools.cli.tune import build as build_schedules

_BOTH_MASKS = {"dtype": "bf16", "mask": ("none", "causal")}
_HOPPER = {"arch": "sm90", "dtype": "bf16", "head_dim": 128}
_DECODING = {"varlen": True, "pack_gqa": True, "split": (False, True), "paged_kv": (False, "boxes", "rows")}

# What the quick benchmarks need, beside the variants of the quick tests.
MEASURED_QUICKLY: dict[tn.Kernel, Sets] = {
    attention: [
        _BOTH_MASKS | {"head_dim": 128},
        _BOTH_MASKS | {"arch": "sm90", "head_dim": (64, 256)},
        _HOPPER | {"softcap": True},
        _HOPPER | _DECODING,
    ],
    attention_backward: [_BOTH_MASKS | {"head_dim": 128}, _BOTH_MASKS | {"arch": "sm90", "head_dim": 64}],
    with_alibi: [_HOPPER | {"mask": "causal"}],
}


def variants_of(quick: bool) -> dict[tn.Kernel, Sets]:
    lists = [tested.quick(), *map(taken_for, rivals_of(quick))]
    lists += [measured.of_the_models(scale, quick) for scale in (HOLLOW, SMALL)]
    lists += [MEASURED_QUICKLY] if quick else [tested.others(), MEASURED, measured.of_the_gallery()]
    return measured.joined(lists)


def taken_for(rival: Rival) -> dict[tn.Kernel, Sets]:
    """What its problems call, on a card and in a rehearsal, as they stand and with each of an option's values."""
    lists = []
    for scale, branch in itertools.product((HOLLOW, SMALL), rival.branches):
        for entry in matching(rival.problems, scale).values():
            own = entry.make().ours(from_source(), branch)
            lists.append(measured.taken_by(own, branch))
            if isinstance(rival, Schedules):
                continue
            for value in rival.values:
                # A value may suit only the full size, and the rehearsal then skips it.
                with contextlib.suppress(*([ArgumentError] if scale.is_small else [])):
                    lists.append(measured.taken_by(with_option(own, rival, value), branch))
    return measured.joined(lists)


def variants_to_tune(rival: Schedules) -> list[tuple[str, str]]:
    """Those that its problems take at full size: each a branch, and the axes as `--only` takes them."""
    found = []
    for branch, entry in itertools.product(rival.branches, matching(rival.problems, HOLLOW).values()):
        for kernel, choice in variants_taken(entry.make().ours(from_source(), branch)):
            if kernel == rival.kernel:
                found.append((branch, ",".join(f"{axis}={spell(value)}" for axis, value in choice.items())))
    if not found:
        raise ArgumentError(f"{rival.kernel} has rival schedules, but none of {rival.problems} calls it")
    return list(dict.fromkeys(found))


def build_bundles(folder: Path, quick: bool) -> None:
    # To build in time, the quick kit leaves out the branches that are built only on request.
    branches = DEFAULT_BRANCHES if quick else list(Branch)
    measured.build(folder / "bundle", variants_of(quick), branches)
    exported.build(folder / exported.LIBRARY, branches)  # The card's machine may have no C compiler.
    for number, rival in enumerate(rivals_of(quick)):
        if isinstance(rival, Schedules):
            build_rival(rival, folder / "tuning" / f"{number:02}")


def build_rival(rival: Schedules, folder: Path) -> None:
    definition = definition_of(from_source()[rival.kernel])
    assert definition is not None
    for branch, axes in variants_to_tune(rival):
        only = [axes] if axes else []
        build_schedules(where_defined(definition).target, str(folder), [branch], only, tries=list(rival.tries))
