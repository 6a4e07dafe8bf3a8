"""The two networks' accuracy and speed, measured on the held-out digits."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from exact8 import QuantizeSymmetric

from .float_network import float_network, quantize_rows
from .int8_network import int8_network
from .model import NODES, PIXEL_SCALE, evaluate, load_digits, load_parameters

_ROUNDS = 5
_CALLS_IN_A_ROUND = 3


@dataclass(frozen=True)
class Timing:
    operator: str
    int8_seconds: float
    float_seconds: float


@dataclass(frozen=True)
class Comparison:
    digits: int
    int8_correct: int
    float_correct: int
    agreed: int
    timings: list[Timing]


def compare() -> Comparison:
    parameters, (images, labels) = load_parameters(), load_digits()
    ours, theirs = int8_network(parameters, len(images)), float_network(parameters)
    with threadpool_limits(1):
        codes, reals = evaluate(ours, images), evaluate(theirs, images * np.float32(PIXEL_SCALE))
        timings = [
            _race(
                node.operator,
                partial(ours[name], *(codes[source] for source in node.inputs)),
                partial(theirs[name], *(reals[source] for source in node.inputs)),
            )
            for name, node in NODES.items()
        ]
        rows = codes["embedding"]
        symmetric = partial(QuantizeSymmetric().configure(rows).run, rows, threads=1)
        timings.append(_race("  its symmetric quantization", symmetric, partial(quantize_rows, rows)))

    int8_answers, float_answers = codes["logits"].argmax(axis=1), reals["logits"].argmax(axis=1)
    return Comparison(
        digits=len(labels),
        int8_correct=int(np.sum(int8_answers == labels)),
        float_correct=int(np.sum(float_answers == labels)),
        agreed=int(np.sum(int8_answers == float_answers)),
        timings=timings,
    )


def _race(operator: str, ours: Callable[[], object], theirs: Callable[[], object]) -> Timing:
    """They take turns, so that a drift in the machine's speed falls on both. A turn counts its best call."""
    rounds = [
        [min(timeit.repeat(call, repeat=_CALLS_IN_A_ROUND, number=1)) for call in (ours, theirs)]
        for _ in range(_ROUNDS)
    ]
    return Timing(operator, *map(statistics.median, zip(*rounds, strict=True)))
