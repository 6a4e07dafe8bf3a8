"""The `exact8` command. Only this package imports Typer and Rich."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from exact8 import __version__

from .bench import bench
from .compare import compare
from .demo import demo
from .explain import explain
from .generate import chat, generate
from .groups import with_groups_spread
from .info import info
from .output import error_lines
from .quantize import quantize
from .run import run
from .verify import verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (run, generate, chat, bench, explain, quantize, compare, verify, info, demo):
    app.command()(with_groups_spread(_command))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"exact8 {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Exact and fast 8-bit neural-network inference on CPUs."""


def main() -> None:
    """Run the command. Bad input ends it with a message on standard error and the status 1."""
    try:
        app(prog_name="exact8")
    except (OSError, TypeError, ValueError, MemoryError) as error:
        sys.exit(f"exact8: error: {error_lines(error)}")
