"""How much memory this process may fill, and giving back what it no longer does."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

from .cgroups import memory_limits

_GENEROUS_GUESS = 1 << 40


class _WindowsMemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("other_totals", ctypes.c_uint64 * 6),
    )


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, capped by the container's limit."""
    return min([_physical_memory() or _GENEROUS_GUESS, *memory_limits(root)])


def _physical_memory() -> int:
    """0 where the system does not say."""
    if sys.platform == "win32":
        status = _WindowsMemoryStatus(length=ctypes.sizeof(_WindowsMemoryStatus))
        succeeded = ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(ctypes.pointer(status))
        return int(status.total_physical) if succeeded else 0
    try:
        return max(os.sysconf("SC_PHYS_PAGES"), 0) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0


def return_freed_memory() -> None:
    """Hand the system what the C library's heap has free. Only glibc keeps it otherwise, and has this function."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
