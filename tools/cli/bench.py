"""`turnout bench`: time the shipped kernels beside their peers, or build the bundle for that."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.arch import DEFAULT_BRANCHES, parse_arch
from turnout.dsl.errors import BundleError
from turnout.providers.outdated import other_compiler, other_shipped_source
from turnout.runtime.bundle import Bundle, bundle_folder
from turnout.tools.cli.options import check_outputs, require_packages, words


def _refuse_if_outdated(bundle: Bundle) -> None:
    """The report would give another release's speeds as this one's."""
    for name, built in bundle.kernels.items():
        if reason := other_compiler(built) or other_shipped_source(built):
            raise BundleError(
                f"{name} in the bundle {bundle.folder} {reason}; build a new bundle with `turnout bench --build DIR`"
            )


def bench(
    build: Annotated[str, typer.Option(metavar="DIR", help="Only build the bundle, which needs no GPU.")] = "",
    bundle: Annotated[str, typer.Option(metavar="DIR", envvar="TURNOUT_BUNDLE", help="The bundle to run.")] = "",
    quick: Annotated[
        bool, typer.Option("--quick", help="A few sizes of each table, on the card's own branch.")
    ] = False,
    table: Annotated[
        list[str] | None, typer.Option(metavar="T[,T]", help="Only these tables. `models` names all the models'.")
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="A[,A]", help="Only these branches. With --build, these too.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Every round, rewritten after each problem.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="The ratios, as an .svg, .png or .pdf.")] = None,
    reference: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Time the shipped kernels beside cuBLAS, cuDNN and their other peers, on a card.

    Each is first checked against float64. It runs from a bundle, and needs no compiler.
    """
    branches = [parse_arch(word) for word in words(arch)]
    if build:
        from turnout.tools.cli import measured

        wanted = dict(measured.MEASURED)
        if importlib.util.find_spec("torch"):
            from turnout.tools.bench.scale import HOLLOW

            wanted = measured.joined([wanted, measured.of_the_gallery(), measured.of_the_models(HOLLOW)])
        else:
            typer.echo("The gallery's and the models' tables are left out, since their problems need torch.", err=True)
        measured.build(bundle_folder(build), wanted, [*DEFAULT_BRANCHES, *branches])
        return
    require_packages("turnout bench", "torch")
    check_outputs("turnout bench", json, plot)
    if bundle:
        _refuse_if_outdated(Bundle(bundle))
    from turnout.tools.bench.scale import FULL
    from turnout.tools.bench.speed import Bench

    running = Bench(bundle, words(table), [branch.name for branch in branches], quick, reference, FULL)
    try:
        for row in running.run():
            typer.echo(row, err=True)
            if json:
                json.write_text(running.report.json())
    finally:
        if running.report.rows:  # A kernel's fault ends the run, but what was measured stands.
            typer.echo(running.report)
            if plot:
                importlib.import_module("turnout.tools.bench.plot").draw(running.report, plot)
    raise typer.Exit(int(not running.report.passed))
