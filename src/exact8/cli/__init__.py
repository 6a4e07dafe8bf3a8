"""The `exact8` command. Only this package imports Typer and Rich."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from exact8 import __version__

from .demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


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
    """Run the command. Bad input ends it with one line on standard error and the status 1."""
    try:
        app(prog_name="exact8")
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"exact8: error: {_printable(str(error))}")


def _printable(text: str) -> str:
    """A message may quote the user's text, which must not break the line or drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
