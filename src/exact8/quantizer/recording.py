"""Calibration feeds, checked once and kept on disk so that they can be read many times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from exact8.frontend.feeds import checked_feeds, feedable
from exact8.graph.model import Graph, ModelError, quoted
from exact8.numerics import Array, is_float
from exact8.progress import Progress

from .data.samples import Feed


class Recording:
    """`file` is scratch space. Only one iteration may be under way at a time."""

    def __init__(self, file: IO[bytes], graph: Graph) -> None:
        self._file, self._graph, self._count = file, graph, 0

    def record(self, feeds: Iterable[Mapping[str, Any]], progress: Progress) -> None:
        if isinstance(feeds, Mapping | str | bytes | np.ndarray) or not isinstance(feeds, Iterable):
            raise ValueError(f"calibration must be an iterable of feed dicts, not a {type(feeds).__name__}")
        ports = feedable(self._graph.inputs)
        for feed in feeds:
            try:
                arrays = checked_feeds(feed, self._graph, ports)
                for name in ports:
                    _check_values(name, arrays[name])
                if arrays and not any(array.size for array in arrays.values()):
                    raise ModelError("it is empty")
            except (ModelError, TypeError) as error:
                raise ModelError(f"calibration sample {self._count}: {error}") from None
            for name in ports:
                np.save(self._file, arrays[name], allow_pickle=False)
            self._count += 1
            progress("Reading data", self._count, None)
        if not self._count:
            raise ValueError("calibration is empty: pass at least one feed, or None to quantize without data")
        progress("Reading data", self._count, self._count)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feed]:
        self._file.seek(0)
        for _ in range(self._count):
            yield {port.name: np.load(self._file).view(port.dtype) for port in self._graph.inputs}


def _check_values(name: str, array: Array) -> None:
    if is_float(array.dtype) and np.isnan(array).any():
        raise ModelError(f"input {quoted(name)} holds NaN")
