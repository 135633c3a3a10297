"""Guards values that have two names. A tn.var may not change while a second name for it waits to be read.

After `old = peak`, both name one variable, and `peak.set(...)` would change `old`. Most readers take `old` for a copy.
A variable's own names are those that its `tn.var` was assigned to, and the parameters that it is passed in; failing
those, the names that it is unpacked to. Any other name may be used to change it, as in
`for acc in accumulators: acc += ...`.
"""

from types import FrameType

from turnout.dsl.tracing.builder import error, users_frames
from turnout.dsl.tracing.bytecode import Position


def refuse_lost_update(symbol: str) -> None:
    """Refuses `a += b` on a tile that came from elsewhere, if nothing reads `a` again. It was meant to change that."""
    position = Position(users_frames()[-1])
    name = position.name_updated()
    is_from_elsewhere = name and (position.is_parameter(name) or position.is_unpacked(name))
    if name and is_from_elsewhere and not position.reads_later(name, after_assignment=True):
        raise error(
            f"`{name} {symbol}= ...` only rebinds `{name}`, which is not read again. A tile does not change in place; "
            "make it a tn.var where it is first made"
        )


class Names:
    """Remembers where a variable was made, to tell later which of its names are its own."""

    def __init__(self) -> None:
        self.made_at = {frame: Position(frame) for frame in users_frames()}

    def check_change(self, variable: object) -> None:
        """Follows the variable outward from the frame that changes it, by the names that handed it on."""
        frames = users_frames()
        in_closures: set[str] = set()
        is_passed = False
        for frame in reversed(frames):
            position, free = Position(frame), set(frame.f_code.co_freevars)
            names = {name for name, held in frame.f_locals.items() if held is variable}
            if not names:
                is_passed = False
                continue
            if frame is frames[-1]:
                used = set(position.mentioned_names()[:1])  # what stands before `.set` or `+=`
            else:
                used = in_closures | set(position.mentioned_names() if is_passed else ())
            used &= names
            for name in sorted(self._second_names(frame, names, used)):
                if position.reads_later(name):
                    raise error(
                        f"this changes a tn.var for which `{name}`, in {frame.f_code.co_name}, is a second name that "
                        f"is read later. To keep the earlier value, give `{name}` the variable's .copy(). To see the "
                        "new one, read the variable by the name that changes it"
                    )
            is_passed = bool(used - free)
            in_closures |= used & free

    def _second_names(self, frame: FrameType, names: set[str], used: set[str]) -> set[str]:
        """Of a frame's names for the variable, those that are neither its own nor how this change reached it."""
        position = Position(frame)
        first = names & self.made_at[frame].assigned_names() if frame in self.made_at else set()
        given = {name for name in names if position.is_parameter(name) or name in frame.f_code.co_freevars}
        # A variable that comes in twice has one own name: the one that changes it.
        own = first | (given & used or given)
        if not own:
            own = set(filter(position.is_unpacked, names))
        if own & used:
            return names - own
        return names - own - used
