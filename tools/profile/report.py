"""The profile as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from turnout.tools.profile.cards import Card
from turnout.tools.profile.launch import LaunchProfile, Line

_MOST_LINES = 8  # of source, for each launch
_UNITS = {
    "dram": "DRAM",
    "tensor": "tensor cores",
    "issue": "issue slots",
    "special": "special functions",
    "shared": "shared memory",
    "l2": "the path to L2",
}


def report(launches: Sequence[LaunchProfile], card: Card) -> str:
    """A launch that is repeated is shown once."""
    total = sum(launch.bound_us for launch in launches)
    count = f"{len(launches):,} launch{'es' if len(launches) != 1 else ''}"
    lines = [
        f"{count} on {card.title}, with {card.multiprocessors} multiprocessors: at least {_time(total)} in all.",
        "Nothing ran on a card. Each time is a lower bound from the card's peak rates, and no measurement.",
    ]
    times = Counter(map(repr, launches))
    for text, launch in {repr(launch): launch for launch in launches}.items():
        lines += ["", *_launch(launch, times[text])]
    return "\n".join(lines)


def _launch(launch: LaunchProfile, times: int) -> Iterator[str]:
    yield f"{launch.kernel} ({launch.variant}), {launch.source}" + (f", {times:,} times" if times > 1 else "")
    others = sorted(launch.bounds_us.items(), key=lambda each: -each[1])[1:3]
    tensors = list(launch.bytes_by_tensor.items())[:4]
    spills = f"{launch.spilled_bytes:,} bytes, with {launch.loop_spills:,} instructions in main loops"
    rows = {
        "bound": f"{_time(launch.bound_us)} by {_UNITS[launch.bound_by]}; "
        + ", ".join(f"{_time(time)} by {_UNITS[unit]}" for unit, time in others),
        "busy": f"{launch.busy:.0%}, with {launch.items:,} work items on {launch.blocks:,} blocks",
        "DRAM": f"{_size(launch.bytes)}: {_size(launch.bytes_read)} read, {_size(launch.bytes_written)} written"
        + "".join(f"; {name} {_size(size)}" for name, size in tensors if size),
        "L2": _size(launch.l2_bytes),
        "sector use": f"{launch.sector_use:.0%}",
        "bank conflicts": f"{launch.bank_conflicts:,} cycles, {launch.loop_bank_conflicts:,} of them in loops"
        if launch.bank_conflicts
        else "none",
        "occupancy": f"{launch.occupancy:.0%}: room for {launch.resident} x {launch.threads} threads, with "
        f"{launch.registers} registers each and {_size(launch.shared_bytes)} of shared memory a block",
        "spills": spills if launch.spilled_bytes else "none",
        "results": "computed" if launch.ran_in_full else "not computed",
    }
    yield from (f"  {name:<15} {value}" for name, value in rows.items())
    if launch.lines:
        yield ""
        yield f"  {'DRAM':>9} {'L2':>9} {'operations':>10} {'sectors':>7} {'conflicts':>13}"
        weightiest = sorted(launch.lines, key=lambda line: -_share(line, launch))[:_MOST_LINES]
        yield from (_line(line) for line in launch.lines if line in weightiest)


def _share(line: Line, launch: LaunchProfile) -> float:
    """Its largest part in any of the launch's counts."""
    names = ("bytes", "l2_bytes", "operations", "bank_conflicts")
    return max(float(getattr(line, name) / max(getattr(launch, name), 1)) for name in names)


def _line(line: Line) -> str:
    dram, l2 = (_size(size) if line.l2_bytes else "" for size in (line.bytes, line.l2_bytes))
    operations = _scaled(line.operations, "") if line.operations else ""
    sectors = "" if line.sector_use is None else f"{line.sector_use:.0%}"
    conflicts = f"{line.bank_conflicts:,}" if line.bank_conflicts else ""
    place = f"{PurePath(line.file).name}:{line.line}"
    return f"  {dram:>9} {l2:>9} {operations:>10} {sectors:>7} {conflicts:>13}  {place}  {line.text}"


def _time(microseconds: float) -> str:
    return f"{microseconds / 1000:,.2f} ms" if microseconds >= 1000 else f"{microseconds:.{3 - (microseconds < 1)}g} us"


def _size(count: int) -> str:
    return _scaled(count, "B")


def _scaled(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}".rstrip()
        count /= 1000
    return f"{count:,.1f} P{unit}"
