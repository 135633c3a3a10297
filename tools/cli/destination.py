"""The folder that a build writes to, and what becomes of the variants that are there already.

A variant stays if the source and the compiler of this build would make the same code of it. Any other is removed, and
the build says so. Where the others belong to another kernel of the same name, the build is refused instead.
"""

import dataclasses
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import ArgumentError, BundleError, RuledOut
from turnout.dsl.labels import label, read_label
from turnout.dsl.switches import spell
from turnout.lowering.driver.toolchain import TOOLCHAIN
from turnout.providers.origin import installed_compiler, is_shipped, release
from turnout.providers.outdated import other_axes, other_compiler, other_program
from turnout.runtime.bundle import Bundle, Compiled
from turnout.runtime.manifest import Built, Interface, Origin, Variant
from turnout.runtime.writing import kernels_in, write_bundle
from turnout.tools.cli.targets import Found
from turnout.tools.cli.users_code import users_code
from turnout.tools.cli.variants import counted
from turnout.tools.tune.candidates import described

Replace = Annotated[bool, typer.Option("--replace", help="Keep none of this kernel's variants that are in the folder.")]
RuledOutLabels = dict[str, list[str]]
"""For each reason, the labels of the variants that it rules out."""


class Destination:
    """One kernel's place in a bundle. Make it before compiling, so that what can be refused is refused early."""

    def __init__(self, folder: Path, found: Found, interface: Interface, replace: bool = False) -> None:
        self.folder = folder
        self.definition = found.definition
        self.interface = interface
        self.replace = replace
        self.origin = Origin(release(), installed_compiler(), found.target, found.source)
        if earlier := _claim(folder).get(interface.name):
            self._refuse_a_namesake(earlier)

    def add(self, compiled: Sequence[Compiled], options: list[str], ruled_out: RuledOutLabels) -> None:
        """Writes these variants, and prints what became of the kernel's earlier ones."""
        variants = [each.variant for each in compiled]
        built = Built(self.interface, is_shipped(self.definition), options, variants, ruled_out, TOOLCHAIN, self.origin)
        write_bundle(self.folder, built, [each.files for each in compiled], self._joined)

    def _refuse_a_namesake(self, earlier: Built) -> None:
        """A kernel that was found elsewhere is this one, moved or under an alias, only if nothing about it differs."""
        if self.replace or earlier.origin is None or earlier.origin.target == self.origin.target:
            return
        with users_code():
            is_same = earlier.interface.same_as(self.interface) and not any(
                other_program(variant, self.definition) for variant in earlier.variants
            )
        if not is_same:
            raise ArgumentError(
                f"{self.folder} has another kernel named {self.interface.name}, from {earlier.origin.target}, and "
                f"{self.origin.target} would take its place. To keep both, give their functions different names (bind "
                "a def, not a lambda), or choose another folder. To discard the other, pass --replace"
            )

    def _joined(self, bundle: Bundle, new: Built) -> Built:
        """The new variants, and the earlier ones that are still good."""
        earlier = bundle.kernels[self.interface.name]
        self._refuse_a_namesake(earlier)  # It may have arrived during this build.
        rebuilt = {_identity(variant): variant for variant in new.variants}
        kept, replaced = [], Counter[str]()
        removed: dict[str, list[Variant]] = {}  # by reason
        for variant in earlier.variants:
            if successor := rebuilt.get(_identity(variant)):
                is_same = successor.fingerprint == variant.fingerprint and not other_compiler(earlier)
                replaced["" if is_same else ", which other source or another compiler built"] += 1
            elif reason := self._why_removed(bundle, earlier, variant):
                removed.setdefault(reason, []).append(variant)
            else:
                options = earlier.options if variant.options is None else variant.options
                kept.append(dataclasses.replace(variant, options=options))
        self._report(earlier, len(kept), replaced, removed)
        if not kept:
            return new
        # Of several schedules for one variant the first serves, and that should be the latest build's.
        variants = sorted([*new.variants, *kept], key=self._position)
        return dataclasses.replace(new, variants=variants, ruled_out=self._ruled_out(earlier, new))

    def _why_removed(self, bundle: Bundle, earlier: Built, variant: Variant) -> str | None:
        if self.replace:
            return "is discarded by --replace"
        with users_code():
            outdated = other_compiler(earlier) or other_axes(earlier, self.definition)
            outdated = outdated or other_program(variant, self.definition)
        return outdated or (None if _is_whole(bundle, variant) else "has a damaged file")

    def _report(self, earlier: Built, kept: int, replaced: Counter[str], removed: dict[str, list[Variant]]) -> None:
        where = f"of {self.interface.name} in {self.folder}"
        if kept:
            typer.echo(f"  keeps {counted(kept)} {where}")
        for remark, count in replaced.items():
            typer.echo(f"  replaces {counted(count)} {where}{remark}")
        for reason, variants in removed.items():
            typer.echo(f"  removes {counted(len(variants))} {where}, as each {reason}:")
            for variant in variants:
                typer.echo(f"    {_title(variant, earlier.interface)}")

    def _position(self, variant: Variant) -> list[int]:
        """Variants are listed by architecture, and then in the order of each axis's values."""
        places = [variant.arch.value]
        for name, axis in self.interface.axes.items():
            places.append([spell(value) for value in axis.values].index(spell(variant.choice[name])))
        return places

    def _ruled_out(self, earlier: Built, new: Built) -> RuledOutLabels:
        """What either build found ruled out, if the source still rules it out, and for the reason that it now gives."""
        joined = {reason: list(labels) for reason, labels in new.ruled_out.items()}
        known = {each for labels in joined.values() for each in labels}
        axes = self.interface.axes
        for earlier_label in itertools.chain(*earlier.ruled_out.values()):
            variant = read_label(earlier_label, axes)
            if variant is None:
                continue
            present_label = label(*variant, axes)
            if present_label in known:
                continue
            if reason := self._why_ruled_out(*variant):
                joined.setdefault(reason, []).append(present_label)
        return joined

    def _why_ruled_out(self, branch: Branch, choice: Choice) -> str | None:
        try:
            with users_code():
                self.definition.trace(branch, choice)
        except RuledOut as reason:
            return str(reason)
        except Exception:  # A mistake in a variant that this build did not select is no fault of the build.
            return None
        return None


def _identity(variant: Variant) -> str:
    """What tells a variant from the kernel's others, whatever the order of its axes and of its schedule's changes."""
    axes = {name: spell(value) for name, value in variant.choice.items()}
    return json.dumps([variant.arch.name, axes, variant.changes], sort_keys=True)


def _title(variant: Variant, interface: Interface) -> str:
    title = label(variant.arch, variant.choice, interface.axes)
    return f"{title} ({described(variant.changes)})" if variant.changes else title


def _is_whole(bundle: Bundle, variant: Variant) -> bool:
    try:
        for launch in variant.launches:
            for kind in launch.files:
                bundle.read(launch, kind)
    except BundleError:
        return False
    return True


def _claim(folder: Path) -> dict[str, Built]:
    """Makes sure that the folder can be written to, and gives the kernels that it holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return kernels_in(folder)
    except OSError as error:
        fault = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ArgumentError(f"cannot use {folder} as the bundle's folder: {fault}") from None
    except BundleError as error:
        raise ArgumentError(f"{error}. Turnout will not overwrite it; remove it, or choose another folder") from None
