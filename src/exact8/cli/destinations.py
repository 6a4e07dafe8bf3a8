"""Checks the files that a command will write, before it does any work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from exact8.graph.model import quoted

PAGE_SUFFIXES = (".html", ".htm")


def check_destination(
    option: str, target: Path | None, others: Iterable[Path | str | None], suffixes: Sequence[str] = ()
) -> None:
    """It must be none of the `others`. Each may be NAME=FILE, with "=" in either part."""
    if target is None:
        return
    label = f"{option} {quoted(str(target))}"
    if suffixes and (target.suffix.lower() not in suffixes or target.is_dir() or not target.parent.is_dir()):
        raise ValueError(f"{label} must name an {suffixes[0]} file in a folder that exists")
    for other in filter(None, others):
        parts = str(other).split("=")
        for path in (Path("=".join(parts[start:])) for start in range(len(parts))):
            if target.resolve() == path.resolve() or (target.exists() and path.exists() and target.samefile(path)):
                raise ValueError(f"{label} would overwrite {quoted(str(path))}")
