"""Writes files so that each appears only once it is whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    draft = path.with_name(_draft_name())
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder, whose files go to `folder` once all are whole. Others stay, unless `outdated`."""
    is_new = not folder.exists()
    draft = folder.with_name(_draft_name()) if is_new else folder / _draft_name()
    draft.mkdir()
    try:
        yield draft
        files = sorted((path for path in draft.rglob("*") if path.is_file()), key=lambda path: path.suffix == ".onnx")
        for path in files:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if is_new and not folder.exists():
            draft.rename(folder)
            return
        for name in outdated:
            if not (draft / name).exists() and (folder / name).is_file():
                (folder / name).unlink()
        for path in files:  # A model comes after the files that it needs.
            target = folder / path.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_name() -> str:
    return f".exact8-{secrets.token_hex(8)}.tmp"
