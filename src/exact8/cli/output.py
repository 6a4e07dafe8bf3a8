"""Prints text, tables and JSON. Text from a model or a user can neither break a line nor drive the terminal."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from exact8.graph.model import ModelError
from exact8.numerics import Array

_UNWRAPPED = 100_000
_GAP = "   "
# Control characters but for tab and newline, and those that reorder a line or start one.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    """For prose, which keeps its lines, its tabs, and the joiners and spaces of every script."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def error_lines(error: Exception) -> str:
    """Only a ModelError has lines of its own: it has already quoted what came from the model."""
    lines = str(error).split("\n") if isinstance(error, ModelError) else [str(error) or type(error).__name__]
    return "\n".join(map(printable, lines))


def console() -> Console:
    """Lines are wrapped only for a terminal."""
    result = Console(markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _UNWRAPPED
    return result


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        console().print(printable(f"{name:<{width}}{value}"), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Sequence[str] = ()) -> None:
    """The columns whose headings are in `numbers` are set to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(_cell(value)) for value in row))
    console().print(table)


def print_wide_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Sequence[str] = ()) -> None:
    """For a last column of long text. Where that would be wrapped, it goes under its row, across the terminal."""
    cells = [[printable(_cell(value)) for value in row] for row in (headings, *rows)]
    widths, terminal = [max(map(len, column)) for column in zip(*cells, strict=True)], console()
    if sum(width + len(_GAP) for width in widths) <= terminal.width:
        print_table(headings, cells[1:], numbers=numbers)
        return
    for index, (*row, text) in enumerate(cells):
        columns = zip(row, widths, headings, strict=False)
        padded = [cell.rjust(width) if heading in numbers else cell.ljust(width) for cell, width, heading in columns]
        terminal.print(_GAP.join(padded), style=None if index else "bold")
        if text:
            terminal.print(Padding.indent(text, widths[0] + 2 * len(_GAP)), style="dim" if index else "bold")
    terminal.print()


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def print_json(document: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so they are null."""
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def shapes_of(feeds: Mapping[str, Array]) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in feeds.items()}


def shapes_line(feeds: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes_of(feeds).items()) or "none"
