"""Which branch a card takes when it has a choice, and what picks and tuning entries make of the later branches."""

import json
from typing import Annotated

import numpy as np
import pytest
from bundles.building import without_compiler
from hollow import hollow, touch

import turnout as tn
from turnout._kernel import definition_of, interface_of
from turnout.dsl.arch import Branch
from turnout.dsl.errors import DeviceError, VariantError
from turnout.runtime import branches, dispatch
from turnout.runtime.tuning import Tuning

pytestmark = pytest.mark.filterwarnings("ignore:Turnout has no branch")

DTYPE = tn.Switch("dtype", tn.f32, tn.f16)
WIDTH = tn.Switch("width", 32, 64, pick=lambda x: x.shape[0], fallback={32: 64})


def new_kernel(schedule=None, width=WIDTH):
    """A kernel that has loaded nothing yet."""

    @tn.kernel(schedule=schedule)
    def mark(x: Annotated[tn.Out, DTYPE, "n"], *, width: Annotated[int, width]):
        touch(x)

    return mark


def taken(kernel, size=8, dtype=np.float32):
    """The branch and the width of the variant that serves a call."""
    served = []
    token = dispatch.listener.set(lambda planned, *_: served.append(planned.prepared.loaded.variant))
    try:
        kernel(np.zeros(size, dtype))
    finally:
        dispatch.listener.reset(token)
    return f"{served[0].arch} {served[0].choice['width']}"


def bundle_of(folder, kernel, *arch, only=()):
    folder.mkdir(exist_ok=True)
    hollow(kernel, folder, arch=arch, only=only)
    return tn.open_bundle(folder)["mark"]


@pytest.fixture
def card(monkeypatch):
    branches.warn_of_older_branch.cache_clear()
    return lambda capability: monkeypatch.setenv("TURNOUT_ARCH", str(capability))


@pytest.mark.parametrize(
    ("capability", "by_default", "with_all"),
    [(87, "sm80", "sm80"), (89, "sm86", "sm89"), (100, "sm86", "sm86"), (120, "sm86", "sm120"), (121, "sm86", "sm86")],
)
def test_a_card_takes_its_own_branch_if_the_bundle_has_it(capability, by_default, with_all, card, tmp_path):
    card(capability)
    assert taken(bundle_of(tmp_path, new_kernel())) == f"{by_default} 32"
    assert taken(bundle_of(tmp_path, new_kernel(), "80,86,89,90,120")) == f"{with_all} 32"


def test_a_card_that_misses_its_own_branch_is_told_how_to_get_it_once(card, tmp_path):
    card(120)
    kernel = bundle_of(tmp_path, new_kernel())
    with pytest.warns(UserWarning, match=r"capability 12\.0 .* runs the sm86 PTX.* --arch sm120") as said:
        assert [taken(kernel), taken(kernel, 40)] == ["sm86 32", "sm86 64"]
    assert sum("--arch" in str(warning.message) for warning in said) == 1


def test_the_branch_is_given_up_before_an_axis(card, tmp_path):
    """The kernel rules sm89 out for the narrow width, so the bundle has that branch for some variants only."""
    card(89)

    def schedule(arch, width):
        tn.require(width == 64 or not arch.has("fp8"), "too narrow")
        return tn.Schedule()

    kernel = bundle_of(tmp_path, new_kernel(schedule), "86,89")
    assert [taken(kernel), taken(kernel, 40)] == ["sm86 32", "sm89 64"]
    assert taken(bundle_of(tmp_path, new_kernel(), "86,89", only=["width=64"])) == "sm89 64"


def test_a_variant_that_only_the_cards_own_branch_has_says_what_to_build(card, tmp_path):
    card(89)

    def schedule(arch, dtype):
        tn.require(dtype == tn.f32 or arch.has("fp8"), "it needs FP8")
        return tn.Schedule()

    message = r"no variant sm86 dtype=f16 .*it needs FP8.* build with --arch sm89 --only dtype=f16,width=32$"
    with pytest.raises(VariantError, match=message):
        taken(bundle_of(tmp_path, new_kernel(schedule)), dtype=np.float16)
    assert taken(bundle_of(tmp_path, new_kernel(schedule), "89"), dtype=np.float16) == "sm89 32"


def test_a_source_kernel_takes_the_default_branch_only_for_lack_of_a_compiler(card, tmp_path, monkeypatch):
    card(89)
    default, own = tmp_path / "default", tmp_path / "own"
    bundle_of(default, new_kernel(), only=["dtype=f32"])
    bundle_of(own, new_kernel(), "89", only=["dtype=f32", "width=64"])
    monkeypatch.setenv("TURNOUT_BUNDLE", str(default))
    assert taken(new_kernel()) == "sm89 32"
    with without_compiler():
        assert taken(new_kernel()) == "sm86 32"
        monkeypatch.setenv("TURNOUT_BUNDLE", f"{default}:{own}")
        assert taken(new_kernel(), 40) == "sm89 64"
        monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "empty"))
        with pytest.raises(VariantError, match=r"has only dtype=f32 .* --arch sm89.* It cannot be compiled here"):
            taken(new_kernel(), dtype=np.float16)


@pytest.mark.parametrize("backend", ["simulator", "reference"])
def test_a_variant_that_the_cards_own_branch_rules_out_runs_on_the_default_one(backend, card, monkeypatch):
    card(120)
    monkeypatch.setenv("TURNOUT_BACKEND", backend)

    def schedule(arch):
        tn.require(not arch.has("tma"), "it must not have TMA")
        return tn.Schedule()

    x = np.zeros(8, np.float32)
    new_kernel(schedule)(x)
    assert x[0] == 1


def test_a_schedule_that_the_cards_own_branch_refuses_runs_on_the_default_one(card):
    card(89)
    kernel = new_kernel(lambda arch: tn.Schedule(resident=16 if arch.has("fp8") else 1))
    with pytest.warns(UserWarning, match="cannot compile mark for sm89, so it runs the sm86 branch: .*1536 threads"):
        assert taken(kernel) == "sm86 32"


def test_a_pick_has_cases_for_a_later_branch_only_where_they_differ(card, tmp_path):
    def cases(pick):
        kernel = new_kernel(width=tn.Switch("width", 32, 64, pick=pick))
        return kernel, [case.when["arch"] for case in interface_of(kernel).picks["width"]]

    kernel, archs = cases(lambda arch: 64 if arch is tn.sm86 else 32)
    card(120)
    assert archs == ["sm80", "sm86", "sm90"]
    assert taken(bundle_of(tmp_path, kernel, "120")) == "sm120 64"

    kernel, archs = cases(lambda arch: 64 if arch.has("tma") else 32)
    assert archs == ["sm80", "sm86", "sm90", "sm120"]
    assert taken(bundle_of(tmp_path, kernel, "120")) == "sm120 64"
    assert taken(bundle_of(tmp_path, kernel)) == "sm86 32"  # The pick follows the branch that runs, not the card.


def test_a_tuning_entry_for_sm86_serves_a_later_branch_that_has_none(tmp_path):
    def entry(arch, group, **axes):
        return {"kernel": "mark", "arch": arch, "axes": axes, "changes": {"group": group}}

    entries = [entry("sm120", 4, width="64"), entry("sm86", 2)]
    (tmp_path / "tuning.json").write_text(json.dumps({"kind": "turnout tuning", "format": 1, "entries": entries}))
    tuning, axes = Tuning(tmp_path / "tuning.json"), definition_of(new_kernel()).signature.axes

    def groups(width):
        choice = {"dtype": tn.f32, "width": width}
        return {str(branch): tuning.changes("mark", axes, branch, choice).get("group") for branch in Branch}

    assert groups(32) == {"sm80": None, "sm86": 2, "sm89": 2, "sm90": None, "sm120": 2}
    assert groups(64) == groups(32) | {"sm120": 4}


@pytest.mark.parametrize(("forced", "actual"), [(89, 86), (120, 90), (120, 121)])
def test_forcing_a_branch_that_the_card_cannot_load_gives_the_default_one(forced, actual):
    branches.branches_for.cache_clear()
    with pytest.warns(UserWarning, match=f"selects the sm{forced} branch, .* so it takes the sm86 branch"):
        assert branches.branches_for(forced, actual) == (Branch.sm86,)
    with pytest.raises(DeviceError, match=rf"selects the sm{forced} branch, which a card of capability 8\.0 cannot"):
        branches.branches_for(forced, 80)


def test_the_branches_that_a_card_can_run():
    assert branches.runnable_branches(120, 101_376) == [Branch.sm120, Branch.sm86]
    assert branches.runnable_branches(90, 232_448) == [Branch.sm90, Branch.sm80, Branch.sm86]
