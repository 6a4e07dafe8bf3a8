"""How Python hands arguments to kernels.

A record is a NamedTuple of integers and addresses, laid out as 64-bit words. It is written once and
shared by every run, so an address that differs between runs names a buffer, and each run brings its own
table of where the buffers are. A record that holds an open size is only a template: each set of sizes gets its own
copy, in the buffer `BOUND_RECORDS`.
"""

from __future__ import annotations

import array
import ctypes
import functools
import sys
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from exact8 import jit
from exact8.jit import I64, Kernel, Pointer, Value
from exact8.sizes import OpenSize

CACHE_LINE = 64
BOUND_RECORDS = 1


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """`array.ctypes.data` takes longer than a small layer. NumPy's C ABI puts that pointer first in an array."""
    word_at, header = ctypes.c_size_t.from_address, object.__basicsize__
    probe = np.empty(1)
    if sys.implementation.name == "cpython" and word_at(id(probe) + header).value == probe.ctypes.data:
        return lambda data: word_at(id(data) + header).value
    return lambda data: data.ctypes.data


address_of = _address_reader()


@dataclass(slots=True, eq=False)
class Ref:
    """An offset in bytes into a buffer. Buffer 0 starts at address zero, and so covers all memory."""

    buffer: int = 0
    offset: int = 0
    owner: object = field(default=None, repr=False)
    """Keeps the memory alive."""
    reaches: frozenset[int] = frozenset()
    """For a record, the buffers besides 0 that it or the records behind it refer to."""

    @staticmethod
    def to(data: NDArray[Any]) -> Ref:
        return Ref(0, address_of(data), data)

    @staticmethod
    def code(kernel: Kernel) -> Ref:
        return Ref(0, jit.address(kernel))

    @staticmethod
    def record(fields: Iterable[Any]) -> Ref:
        """Write integers, addresses and tuples of them, in order."""
        words: list[Any] = []
        refs: list[Ref] = []
        _flatten(fields, words, refs)
        reaches = frozenset([ref.buffer for ref in refs if ref.buffer]).union(*[ref.reaches for ref in refs])
        owners = [ref.owner for ref in refs if ref.owner is not None]
        if BOUND_RECORDS in reaches or OpenSize in map(type, words):
            return Ref(BOUND_RECORDS, 0, OpenRecord(words, owners), reaches)
        encoded = array.array("q", words)
        return Ref(0, encoded.buffer_info()[0], (encoded, *owners), reaches)

    def __add__(self, offset: int) -> Ref:
        return Ref(self.buffer, self.offset + offset, self.owner, self.reaches)

    def __deepcopy__(self, memo: object) -> Ref:
        return self  # A copy of the owner would not keep this address alive.

    def __reduce__(self) -> NoReturn:
        raise TypeError("a prepared layer holds addresses in this process; configure it where it will run")


@dataclass(slots=True, eq=False)
class OpenRecord:
    """What a `Ref` into `BOUND_RECORDS` owns. Its offset counts from the start of this record."""

    words: list[Any]
    """Integers, open sizes, and a `Ref` in place of each offset of another such record."""
    owners: list[object]


def _flatten(fields: Iterable[Any], words: list[Any], refs: list[Ref]) -> None:
    for item in fields:
        if type(item) is Ref:
            words += (item.buffer, item if item.buffer == BOUND_RECORDS else item.offset)
            refs.append(item)
        elif isinstance(item, tuple):
            _flatten(item, words, refs)
        else:
            words.append(item)


def words_in(fields: Iterable[Any]) -> int:
    """How many `Ref.record` writes."""
    return sum([2 if type(item) is Ref else words_in(item) if isinstance(item, tuple) else 1 for item in fields])


def read(layout: type, records: Pointer, buffers: Pointer, index: Value | int = 0) -> Any:
    """In a kernel, load one of an array of records: integers become Values, and addresses Pointers."""
    words = records.view(I64) + index * _word_count(layout)
    loaded = SimpleNamespace()
    for name, kind in _fields(layout).items():
        if kind is int:
            setattr(loaded, name, words[0])
        elif kind is Ref:
            setattr(loaded, name, (buffers.view(I64) + words[0]).load_pointer() + words[1])
        else:
            setattr(loaded, name, read(kind, words, buffers))
        words += _word_count(kind)
    return loaded


@functools.cache
def _fields(layout: type) -> dict[str, type]:
    return typing.get_type_hints(layout)


def record_bytes(layout: type) -> int:
    return 8 * _word_count(layout)


def _word_count(kind: type) -> int:
    return 1 if kind is int else 2 if kind is Ref else sum(map(_word_count, _fields(kind).values()))


def aligned_empty(count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """An array that starts on a cache line."""
    size = count * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size].view(dtype)
