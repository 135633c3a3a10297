"""The `turnout` command. It exits with 0 on success, 1 for a fault found, and 2 for a usage error."""

import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from turnout.dsl.errors import ArgumentError, Error, LayoutError, VariantError
from turnout.lowering.driver.toolchain import TOOLCHAIN
from turnout.providers.origin import installed_compiler, release
from turnout.runtime.manifest import FORMAT
from turnout.tools.cli import targets
from turnout.tools.cli.bench import bench
from turnout.tools.cli.check import check
from turnout.tools.cli.compile import compile_bundle
from turnout.tools.cli.emit import emit
from turnout.tools.cli.explain import explain
from turnout.tools.cli.export import export_bundle
from turnout.tools.cli.inspect import abridged, inspect_bundle
from turnout.tools.cli.layout import layout
from turnout.tools.cli.profile import profile
from turnout.tools.cli.tune import tune

USAGE_ERRORS = (ArgumentError, LayoutError, VariantError)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile_bundle)
app.command("export")(export_bundle)
app.command()(check)
app.command()(profile)
app.command()(bench)
app.add_typer(tune, name="tune")
app.command()(emit)
app.command()(explain)
app.command("inspect")(inspect_bundle)
app.command(context_settings={"ignore_unknown_options": True})(layout)  # An expression may start with a minus.


def _show_version(wanted: bool) -> None:
    if wanted:
        compiler = abridged(installed_compiler())
        typer.echo(f"turnout {release()}, compiler {compiler}, bundle format {FORMAT}, for {TOOLCHAIN}")
        raise typer.Exit


@app.callback()
def _turnout(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile Turnout kernels, check, time and tune them, export them as C, and look into bundles and layouts."""


def _show_warning(message: Warning | str, *_where: object) -> None:
    typer.echo(f"warning: {message}", err=True)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        targets.IS_OWN_PROCESS = True
        gc.set_threshold(100_000, 50)  # Lowering makes many small objects, and few cycles.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            app(arguments, prog_name="turnout")
    except (Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, USAGE_ERRORS) else 1)
