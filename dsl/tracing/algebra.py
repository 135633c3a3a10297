"""The public composition and divides, which take a view as well as a layout."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from turnout.dsl import core
from turnout.dsl.tracing.composed import Composed
from turnout.dsl.tracing.views import View


def _on_views(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Extends an operation on layouts to views. On a view it gives a view of the same tensor, with its edges kept."""

    @wraps(operation)
    def wrapped(layout: Any, tiler: Any) -> Any:
        if not isinstance(layout, View):
            return operation(layout, tiler)
        layout._check_composable()
        return layout._through(Composed.by_operation(layout._extents, operation, tiler))

    return wrapped


composition = _on_views(core.composition)
logical_divide = _on_views(core.logical_divide)
zipped_divide = _on_views(core.zipped_divide)
tiled_divide = _on_views(core.tiled_divide)
flat_divide = _on_views(core.flat_divide)
