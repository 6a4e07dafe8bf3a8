"""Shows the progress of long work on standard error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from exact8.progress import Progress

from .output import printable


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    """A bar in a terminal, and elsewhere a line for each stage."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Bars(*columns, console=console, transient=True, redirect_stdout=False)

    def show(stage: str, done: int, total: int | None) -> None:
        stage = printable(stage[:1].upper() + stage[1:])
        if not bars.tasks or bars.tasks[0].description != stage:
            for task in bars.task_ids:
                bars.remove_task(task)
            bars.add_task(stage, total=total)
            if not console.is_terminal:
                console.print(stage, soft_wrap=True)
        bars.update(bars.task_ids[0], completed=done, total=total)

    with bars if console.is_terminal else contextlib.nullcontext():
        yield show
