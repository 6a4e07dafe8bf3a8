"""Arrays over memory that a caller gives by its address."""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import mmap
import sys
from types import SimpleNamespace

import numpy as np

from exact8.numerics import Array, DType

_MS_ASYNC = 1


def array_at(address: int, shape: tuple[int, ...], dtype: DType) -> Array:
    """The caller must keep the memory alive. Whose it is cannot be checked, but on Linux it must at least be mapped."""
    if isinstance(address, bool) or not isinstance(address, int | np.integer):
        raise TypeError(f"buffer_ptr must be an address, as an integer, not {type(address).__name__}")
    address, size = int(address), math.prod(shape) * dtype.itemsize
    if not size:  # PyTorch gives an empty tensor the address 0.
        return np.empty(shape, dtype)
    if not 0 < address <= sys.maxsize - size or not _may_be_mapped(address, size):
        raise ValueError(f"buffer_ptr {address:#x} is not the address of {size:,} bytes of this process's memory")
    # Not a ctypes array, whose class for each length would stay in a cache.
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype).reshape(shape)


def _may_be_mapped(address: int, size: int) -> bool:
    """On Linux an asynchronous `msync` does nothing but check its range."""
    if sys.platform != "linux":
        return True
    offset = address % mmap.PAGESIZE
    status = _libc().msync(ctypes.c_void_p(address - offset), ctypes.c_size_t(offset + size), _MS_ASYNC)
    return status == 0 or ctypes.get_errno() != errno.ENOMEM


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
