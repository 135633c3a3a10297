"""The `turnout` command. It exits with 0 on success, 1 for a fault found, and 2 for a usage error."""

import sys

import typer

from turnout.cli.compile import compile_bundle
from turnout.cli.emit import emit
from turnout.cli.inspect import inspect_bundle
from turnout.cli.layout import layout
from turnout.dsl.errors import ArgumentError, Error, LayoutError, VariantError

USAGE_ERRORS = (ArgumentError, LayoutError, VariantError)

app = typer.Typer(
    help="Compile Turnout kernels to cubins, and look into kernels, bundles and layouts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(compile_bundle)
app.command()(emit)
app.command("inspect")(inspect_bundle)
app.command(context_settings={"ignore_unknown_options": True})(layout)  # An expression may start with a minus.


def main() -> None:
    try:
        app(prog_name="turnout")
    except Error as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, USAGE_ERRORS) else 1)
