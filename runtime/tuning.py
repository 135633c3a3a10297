"""The tuning file: for some variants of some kernels, changes to their schedules. docs/tuning.md has its format."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from turnout.dsl.arch import Arch, parse_arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import BundleError, VariantError
from turnout.dsl.switches import Switch, spell
from turnout.runtime import settings
from turnout.runtime.manifest import Json

KIND, FORMAT = "turnout tuning", 1
_FIELDS = {"kernel": str, "arch": str, "axes": dict, "changes": dict}


def key_of(kernel: str, arch: Arch, choice: Choice) -> Json:
    return {"kernel": kernel, "arch": str(arch), "axes": {axis: spell(value) for axis, value in choice.items()}}


class Tuning:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        """By default TURNOUT_TUNING's, and with no file an empty one."""
        self.path = settings.tuning_file() if path is None else path
        self.entries: list[Json] = _read(Path(os.path.expanduser(self.path))) if self.path else []

    def changes(self, kernel: str, axes: Mapping[str, Switch], arch: Arch, choice: Choice) -> Json:
        """Those of the last entry that names this variant. An axis that an entry leaves out may have any value."""
        found = {}
        for number, entry in enumerate(self.entries, 1):
            if entry["kernel"].strip().lower() == kernel.lower():
                try:
                    named = _named(entry, axes)
                except VariantError as error:
                    raise BundleError(f"entry {number} of {self.path}, for {kernel}: {error}") from None
                if parse_arch(entry["arch"]) == arch and all(choice[axis] == named[axis] for axis in named):
                    found = entry["changes"]
        return found

    def set(self, key: Json, found: Json) -> None:
        self.entries = [*(entry for entry in self.entries if entry | key != entry), key | found]

    def encoded(self) -> bytes:
        entries = ",\n".join(f"  {json.dumps(entry)}" for entry in self.entries)
        return f'{{"kind": "{KIND}", "format": {FORMAT}, "entries": [\n{entries}\n]}}\n'.encode()


def _named(entry: Json, axes: Mapping[str, Switch]) -> Choice:
    if unknown := sorted(entry["axes"].keys() - axes.keys()):
        raise VariantError(f"there is no axis {unknown[0]!r}; the axes are {', '.join(axes) or 'none'}")
    return {axis: axes[axis].parse(value) for axis, value in entry["axes"].items()}


def _read(path: Path) -> list[Json]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(f"cannot read the tuning file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BundleError(f"the tuning file {path} is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("kind") != KIND or type(data.get("format")) is not int:
        raise BundleError(f'{path} is not a tuning file: it needs "kind": "{KIND}", and a "format"')
    if data["format"] > FORMAT:
        raise BundleError(f"{path} has format {data['format']}, and this Turnout reads up to {FORMAT}; upgrade Turnout")
    entries = data.get("entries")
    if not isinstance(entries, list):
        raise BundleError(f'the tuning file {path} needs a list of "entries"')
    for number, entry in enumerate(entries, 1):
        for name, kind in _FIELDS.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(name), kind):
                raise BundleError(
                    f'entry {number} of {path} needs "{name}", as {"text" if kind is str else "an object"}'
                )
        try:
            parse_arch(entry["arch"])
        except VariantError as error:
            raise BundleError(f"entry {number} of {path}: {error}") from None
    return entries
