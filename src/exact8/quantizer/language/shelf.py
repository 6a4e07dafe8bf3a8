"""Keeps arrays whose total grows with the model's depth in files."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from exact8.numerics import Array, DType

_ALIGNMENT = 64


class Shelf:
    """Arrays stay in memory up to a number of bytes. The others take memory only while someone refers to them."""

    def __init__(self, path: Path, memory_bytes: int = 0) -> None:
        self._path, self._room = path, memory_bytes
        self._held: dict[str, Array] = {}
        self._places: dict[str, tuple[int, DType, tuple[int, ...]]] = {}

    def put(self, key: str, value: Array) -> None:
        if value.nbytes <= self._room:
            self._held[key], self._room = value, self._room - value.nbytes
            return
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            self._places[key] = file.tell(), value.dtype, value.shape
            file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)

    def get(self, key: str) -> Array:
        """What is written to it stays."""
        if key in self._held:
            return self._held[key]
        offset, dtype, shape = self._places[key]
        return np.asarray(np.memmap(self._path, dtype, "r+", offset, shape))

    def all(self) -> dict[str, Array]:
        """Through one mapping, since each takes a file descriptor."""
        data = np.asarray(np.memmap(self._path, np.uint8, "r")) if self._places else b""
        return self._held | {
            key: np.ndarray(shape, dtype, data, offset) for key, (offset, dtype, shape) in self._places.items()
        }
