"""Runs one checkout of exact8 for `regression.py`, which chooses it with PYTHONPATH."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from operators import RANDOM, codes, convolutions, elementwise, matmuls, ours
from probe import digest
from remote import serve
from timing import time_calls

import exact8
from exact8 import Quantization


def small_calls() -> Iterator[tuple[str, Callable[[], object]]]:
    """Calls whose time is mostly Python's."""
    a, weights = codes(4, 16), codes(16, 16).view(np.int8)
    image, kernel = codes(1, 8, 8, 8), codes(3, 3, 8, 8).view(np.int8)
    reals, given, wanted = RANDOM.normal(size=(4, 16)).astype(np.float32), Quantization(0.02, 120), Quantization(0.03)
    binary = {"a_quant": given, "b_quant": given, "out_quant": wanted}
    yield "matmul 1 x 16 x 16", functools.partial(exact8.MatMul().configure(a[:1], weights).run, a[:1])
    for call in (
        functools.partial(exact8.matmul, a, weights),
        functools.partial(exact8.conv2d, image, kernel),
        functools.partial(exact8.add, a, a, **binary),
        functools.partial(exact8.multiply, a, a, **binary),
        functools.partial(exact8.quantize, reals, given),
        functools.partial(exact8.dequantize, a, given),
        functools.partial(exact8.requantize, a, given, wanted),
        functools.partial(exact8.quantize_symmetric, reals),
        functools.partial(exact8.hybrid_fully_connected, reals, weights, weight_scale=0.01),
    ):
        yield f"one-shot {call.func.__name__}", call


class Worker:
    """Choosing a call gives the digest of its outputs, and `time` then times it."""

    def package(self) -> Path:
        return Path(exact8.__file__).parent

    def configure_layers(self) -> list[str]:
        cases = (*matmuls(), *convolutions(), *elementwise())
        self.layers = {case.name: ours(case, 1) for case in cases} | dict(small_calls())
        return list(self.layers)

    def choose_layer(self, name: str) -> str:
        return self._choose(self.layers[name])

    def choose_model(self, path: Path, feeds: dict[str, np.ndarray], threads: int) -> str:
        return self._choose(functools.partial(exact8.InferenceSession(path, threads=threads).run, None, feeds))

    def _choose(self, call: Callable[[], object]) -> str:
        self.call, outputs = call, call()
        return digest([outputs] if isinstance(outputs, np.ndarray) else outputs)

    def time(self, count: int) -> float:
        return time_calls(self.call, count)


if __name__ == "__main__":
    serve(Worker())
