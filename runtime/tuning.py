"""The tuning file: for some variants of some kernels, changes to their schedules. docs/tuning.md has its format."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from turnout.dsl.arch import Branch, parse_arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import BundleError, VariantError
from turnout.dsl.switches import Switch, spell
from turnout.runtime import kernel_names, settings
from turnout.runtime.manifest import Json

KIND, FORMAT = "turnout tuning", 1
_FIELDS = {"kernel": str, "arch": str, "axes": dict, "changes": dict}


def key_of(kernel: str, branch: Branch, choice: Choice) -> Json:
    """The fields of an entry that say which variant it is for."""
    return {"kernel": kernel, "arch": branch.name, "axes": {axis: spell(value) for axis, value in choice.items()}}


class Tuning:
    """A tuning file's entries.

    An entry may be for a kernel that this process never defines, so an unknown name is not always a mistake. A file
    that lists its `kernels` settles that. In one that does not, a name is a mistake if it is nearly that of the kernel
    which is being looked up.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        """By default TURNOUT_TUNING's, and with no file an empty one."""
        self.path = settings.tuning_file() if path is None else path
        data = _read(Path(os.path.expanduser(self.path))) if self.path else {"entries": []}
        self.entries: list[Json] = data["entries"]
        self.kernels: list[str] | None = data.get("kernels")

    def changes(self, kernel: str, axes: Mapping[str, Switch], branch: Branch, choice: Choice) -> Json:
        """Those of the last entry that names this variant. An axis that an entry leaves out may have any value.

        With no entry for the branch itself, one for its default branch applies, as that branch's schedule does.
        """
        self.refuse_misspellings(kernel, axes)
        found: dict[Branch, Json] = {}
        for number, entry in enumerate(self.entries, 1):
            if _kernel_of(entry) == kernel.lower():
                try:
                    named = _named(entry, axes)
                except VariantError as error:
                    raise BundleError(f"entry {number} of {self.path}, for {kernel}: {error}") from None
                if all(choice[axis] == named[axis] for axis in named):
                    found[parse_arch(entry["arch"])] = entry["changes"]
        return found.get(branch, found.get(branch.default, {}))

    def refuse_misspellings(self, kernel: str, axes: Mapping[str, Switch]) -> None:
        """Raises for an entry whose kernel is not in the file's list, or else seems to be meant for this one."""
        for number, entry in self._of_unknown_kernels():
            if entry["axes"].keys() <= axes.keys() and kernel_names.is_slip_for(_kernel_of(entry), kernel):
                raise self._unknown(number, f"Did you mean {kernel}?")
            if self.kernels is not None:
                raise self._unknown(number, f"The file's kernels are {', '.join(self.kernels) or 'none'}.")

    def refuse_if_meant_for(self, kernel: str) -> None:
        """For a file that was given to one kernel's build. If no entry names that kernel, an unknown name may mean it.

        An entry that says what card measured it got its name from `turnout tune run`, and not from a person.
        """
        if all(_kernel_of(entry) != kernel.lower() for entry in self.entries):
            for number, entry in self._of_unknown_kernels():
                if "card" not in entry:
                    raise self._unknown(number, f"No entry names {kernel}, which is being built.")

    def set(self, key: Json, found: Json) -> None:
        """Adds an entry, in place of any for the same variant."""
        others = [entry for entry in self.entries if any(entry[field] != value for field, value in key.items())]
        self.entries = [*others, key | found]

    def encoded(self) -> bytes:
        """The file's content, with one entry to a line."""
        kernels = json.dumps(sorted({*(self.kernels or ()), *(entry["kernel"] for entry in self.entries)}))
        entries = ",\n".join(f"  {json.dumps(entry)}" for entry in self.entries)
        return f'{{"kind": "{KIND}", "format": {FORMAT}, "kernels": {kernels}, "entries": [\n{entries}\n]}}\n'.encode()

    def _of_unknown_kernels(self) -> Iterator[tuple[int, Json]]:
        """The entries, with their numbers, whose kernels neither this process nor the file's list knows."""
        listed = {name.strip().lower() for name in self.kernels or ()}
        for number, entry in enumerate(self.entries, 1):
            if _kernel_of(entry) not in listed and not kernel_names.is_known(_kernel_of(entry)):
                yield number, entry

    def _unknown(self, number: int, hint: str) -> BundleError:
        name = self.entries[number - 1]["kernel"]
        return BundleError(
            f"entry {number} of {self.path} is for {name!r}, and no such kernel is known. {hint} Correct the name; or "
            f'if that kernel is defined elsewhere, list it beside "entries", as in "kernels": [{json.dumps(name)}]'
        )


def _kernel_of(entry: Json) -> str:
    """An entry's kernel, whatever the case and the spaces that it was typed with."""
    name: str = entry["kernel"]
    return name.strip().lower()


def _named(entry: Json, axes: Mapping[str, Switch]) -> Choice:
    if unknown := sorted(entry["axes"].keys() - axes.keys()):
        raise VariantError(f"there is no axis {unknown[0]!r}; the axes are {', '.join(axes) or 'none'}")
    return {axis: axes[axis].parse(value) for axis, value in entry["axes"].items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """A JSON object. Of two values for one key, the parser would drop the first in silence."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'an object has "{key}" twice')
    return dict(pairs)


def _read(path: Path) -> Json:
    """The file's fields, once each is known to be of the right type."""
    try:
        data = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise BundleError(f"cannot read the tuning file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BundleError(f"the tuning file {path} is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise BundleError(f'{path} is not a tuning file: it needs "kind": "{KIND}"')
    if type(data.get("format")) is not int:
        found = json.dumps(data.get("format"))
        raise BundleError(f'the "format" of the tuning file {path} must be an integer such as {FORMAT}, not {found}')
    if data["format"] > FORMAT:
        raise BundleError(f"{path} has format {data['format']}, and this Turnout reads up to {FORMAT}; upgrade Turnout")
    entries = data.get("entries")
    if not isinstance(entries, list):
        raise BundleError(f'the tuning file {path} needs a list of "entries"')
    kernels = data.get("kernels", [])
    if not isinstance(kernels, list) or not all(isinstance(name, str) for name in kernels):
        raise BundleError(f'the "kernels" of the tuning file {path} must be a list of names')
    for number, entry in enumerate(entries, 1):
        for name, kind in _FIELDS.items():
            if not isinstance(entry, dict) or not isinstance(entry.get(name), kind):
                wanted = "text" if kind is str else "an object"
                raise BundleError(f'entry {number} of {path} needs "{name}", as {wanted}')
        try:
            parse_arch(entry["arch"])
        except VariantError as error:
            raise BundleError(f"entry {number} of {path}: {error}") from None
    return data
