"""Checks for memory ahead of native code that ends the process when an allocation fails, as LLVM does."""

from __future__ import annotations

import mmap


def reserved(size: int) -> mmap.mmap:
    """Untouched pages, which leave this much room once they are closed."""
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno is None:  # A signal handler's, such as a TimeoutError.
            raise
        raise MemoryError(f"preparing a kernel needs {size >> 20} MiB") from None
