"""The layout of Hugging Face's cache, in which a snapshot's files are links to blobs."""

from __future__ import annotations

import re
from pathlib import Path

_REPOSITORY = re.compile(r"(?:model|dataset|space|kernel)s--.+")


def blob_stores(folder: Path) -> tuple[Path, ...]:
    """For a resolved folder within a snapshot: its repository's blobs, and those that all repositories share."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and _REPOSITORY.fullmatch((repository := snapshots.parent).name):
            return repository / "blobs", repository.parent / "blobs"
    return ()
