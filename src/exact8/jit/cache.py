"""Compiled kernels on disk. Every failure here is a miss: the cost is one compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MAX_ENTRY_BYTES = 16 << 20


def folder() -> Path:
    if chosen := os.environ.get("EXACT8_CACHE"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("exact8", appauthor=False)


def read(key: str) -> bytes | None:
    """The entry, if it is whole and nobody else could have written it. It is about to be executed."""
    # Without O_NONBLOCK, a pipe under the entry's name would hang the open.
    flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
    try:
        with open(folder() / key, "rb", opener=lambda path, _: os.open(path, flags)) as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except (OSError, RuntimeError):
        return None
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        destination = folder()
        destination.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=destination, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, destination / key)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    """Covers the key, so that a whole entry under another's name is a miss too."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_ENTRY_BYTES:
        return False
    if not hasattr(os, "geteuid"):  # Windows: the mode says nothing, and the default folder is private.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
