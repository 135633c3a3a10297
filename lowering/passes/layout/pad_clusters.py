"""Rounds the work up to whole clusters. A spare block loads for its peers, and stores nothing."""

from turnout.dsl.ir.expressions import TRUE, Expr, ceil_div
from turnout.dsl.ir.statements import Print, Store, Tiles, When, transform
from turnout.lowering.ir.launch import Launch


def pad_clusters(launch: Launch) -> None:
    if launch.schedule.cluster == (1, 1):
        return
    (work,) = launch.body
    assert isinstance(work, Tiles)
    if launch.schedule.cluster[1] > 1 and len(work.extents) < 2:
        raise launch.refuse(f"cluster={launch.schedule.cluster} needs a second work coordinate in tn.tiles")
    extents = list(work.extents)
    real: Expr = TRUE
    for n, size in enumerate(launch.schedule.cluster):
        if size > 1:
            real &= work.target[n] < extents[n]
            extents[n] = ceil_div(extents[n], size) * size
    body = transform(work.body, lambda s: [When(real, body=[s], **s.at)] if isinstance(s, Store | Print) else None)
    launch.body = [work.but(extents=tuple(extents), body=body)]
