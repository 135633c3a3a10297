"""Reads a bundle: `manifest.json`, and a cubin, a PTX and a CuTe source file for each launch."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import BundleError, Error, VariantError
from turnout.dsl.labels import axes_that_are_on, full_label, label
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.runtime import kernel_names
from turnout.runtime.branches import Request
from turnout.runtime.manifest import FORMAT, KIND, Built, Json, Launch, Variant, read_kernel
from turnout.runtime.tuning import Tuning
from turnout.runtime.validation import FAULTS, check_kernel, check_variant

MANIFEST = "manifest.json"

Files = Mapping[str, bytes]
"""One launch's contents, by the keys of `SUFFIXES`."""


@dataclass(frozen=True)
class Compiled:
    """A variant with its code."""

    variant: Variant
    files: Sequence[Files]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def checksum(manifest: Json) -> str:
    """Of what a manifest says, however it is laid out."""
    said = {key: value for key, value in manifest.items() if key != "sha256"}
    return sha256(json.dumps(said, sort_keys=True, separators=(",", ":")).encode())


def launches_of(kernels: Mapping[str, Built]) -> Iterator[Launch]:
    return (launch for built in kernels.values() for variant in built.variants for launch in variant.launches)


def bundle_folder(typed: str | os.PathLike[str]) -> Path:
    """People name a bundle by its folder, or by its manifest."""
    path = Path(os.path.expanduser(typed))
    return path.parent if path.name == MANIFEST else path


class Bundle:
    """A bundle whose manifest has passed its checks. Each of its other files is checked when it is read."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = bundle_folder(folder).absolute()
        path = self.folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
        except OSError as error:
            raise BundleError(f"{self.folder} is not a bundle: cannot read {MANIFEST}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise BundleError(f"{path} is damaged, or is not Turnout's: it is not JSON ({error})") from None
        if not isinstance(manifest, dict) or manifest.get("kind") != KIND:
            raise BundleError(f"{path} is not the manifest of a Turnout bundle")
        self.format = manifest.get("format")
        if type(self.format) is int and self.format > FORMAT:
            raise BundleError(
                f"{path} has format {self.format}, and this Turnout reads up to {FORMAT}; upgrade Turnout"
            )
        with self._reading():
            if manifest["sha256"] != checksum(manifest):
                raise ValueError("it does not match its checksum")
            self.kernels = {name: read_kernel(name, kernel) for name, kernel in manifest["kernels"].items()}
            for built in self.kernels.values():
                check_kernel(built)
        for name in self.kernels:
            kernel_names.register(name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (Error, *FAULTS) as error:
            fault = f"nothing is known as {error}" if isinstance(error, KeyError) else error
            raise BundleError(f"{self.folder / MANIFEST} was edited or damaged: {fault}") from None

    def read(self, launch: Launch, kind: str) -> bytes:
        path: Path = self.folder / launch.files[kind]["name"]
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}; build the bundle again") from None
        if sha256(content) != launch.files[kind]["sha256"]:
            raise BundleError(f"{path} does not match its checksum; build the bundle again")
        return content

    def load(self, variant: Variant) -> Compiled:
        (built,) = (built for built in self.kernels.values() if any(variant is each for each in built.variants))
        with self._reading():
            check_variant(built.interface, variant)
        return Compiled(variant, [{k: self.read(launch, k) for k in ("cubin", "ptx")} for launch in variant.launches])

    def find(
        self, name: str, axes: Mapping[str, Switch], requests: Sequence[Request], pinned: Collection[str]
    ) -> Variant:
        """The variant that serves a call best, among those of the branches that its card may take.

        An axis that the caller has not pinned may fall back. The fallbacks are those of `axes`, which come from the
        kernel's source if there is one. The branch is given up first, then earlier axes before later ones. Of several
        schedules for one variant it takes the tuned one, or else the first.
        """
        built = self.kernels[name]
        found: list[tuple[list[int], Variant]] = []
        misses: dict[Branch, str] = {}
        for request in requests:
            serving = _serving_values(axes, request.choice, pinned)
            try:
                variants = self._matching(built, axes, request, serving)
            except VariantError as miss:
                misses[request.branch] = str(miss)
            else:
                found += [(_distance(variant, serving), variant) for variant in variants]
        if not found:
            raise VariantError(_joined_misses(built, axes, requests, misses))

        _, best = min(found, key=lambda pair: pair[0])
        tuned = Tuning().changes(name, axes, best.arch, best.choice)
        for _, variant in found:
            if tuned and (variant.arch, variant.choice, variant.changes) == (best.arch, best.choice, tuned):
                return variant
        return best

    def _matching(
        self, built: Built, axes: Mapping[str, Switch], request: Request, serving: Mapping[str, list[str]]
    ) -> list[Variant]:
        """Narrows the built variants axis by axis, so that a refusal names the first axis that has no match."""
        wanted = label(request.branch, request.choice, axes)
        for reason, labels in built.ruled_out.items():
            if wanted in labels or full_label(request.branch, request.choice) in labels:
                raise VariantError(f"there is no variant {wanted}: {reason}")
        left = built.variants
        for axis, allowed in {"arch": [spell(request.branch)], **serving}.items():
            values = [spell(variant.arch if axis == "arch" else variant.choice[axis]) for variant in left]
            left = [variant for variant, value in zip(left, values) if value in allowed]
            if left:
                continue
            message = (
                f"this call needs {axis}={allowed[0]} ({wanted}), but the bundle {self.folder} has only "
                f"{axis}={spell_all(dict.fromkeys(values))} for it"
            )
            if built.built_with:
                message += f". It was built {built.built_with}"
            switch = axes.get(axis)
            if switch and switch.opt_in and set(values) == {spell(switch.off)}:
                message += f". The axis is opt-in: build with --enable {axis}"
            raise VariantError(message)
        return left


def _serving_values(axes: Mapping[str, Switch], choice: Choice, pinned: Collection[str]) -> dict[str, list[str]]:
    """For each axis, the value that a call wants and then those that it may fall back to, as they are spelled."""
    serving = {}
    for axis, value in choice.items():
        values = [value] if axis in pinned else axes[axis].stand_ins(value)
        serving[axis] = [spell(each) for each in values]
    return serving


def _distance(variant: Variant, serving: Mapping[str, list[str]]) -> list[int]:
    """How many fallbacks a variant is from a call on each axis. The last axis comes first, as it counts most."""
    return [serving[axis].index(spell(variant.choice[axis])) for axis in reversed(list(serving))]


def _joined_misses(
    built: Built, axes: Mapping[str, Switch], requests: Sequence[Request], misses: Mapping[Branch, str]
) -> str:
    """Says what is lacking in the branches that the bundle holds, and what to build if the card's own is not one."""
    held = {variant.arch for variant in built.variants}
    own, last = requests[0], requests[-1]
    message = ". And ".join(miss for branch, miss in misses.items() if branch in held) or misses[last.branch]
    if own is not last and own.branch not in held:
        options = f"--arch {own.branch}"
        on = axes_that_are_on(own.choice, axes)
        if on:  # The kernel's default sets may leave these values out.
            options += " --only " + ",".join(f"{axis}={spell(value)}" for axis, value in on.items())
        message += f". This card has a branch of its own, which the bundle lacks: build with {options}"
    return message
