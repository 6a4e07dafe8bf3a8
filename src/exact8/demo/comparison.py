"""The two networks' accuracy and speed, measured on the held-out digits."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from exact8.session import InferenceSession

from .float_network import float_network, quantize_rows
from .int8_network import model_bytes, part
from .model import NODES, PIXEL_SCALE, evaluate, load_digits, load_parameters

_ROUNDS = 5
_CALLS_IN_A_ROUND = 3


class Timing(NamedTuple):
    operator: str
    int8_seconds: float
    float_seconds: float


@dataclass(frozen=True)
class Scoreboard:
    digits: int
    int8_correct: int
    float_correct: int
    agreed: int
    timings: list[Timing]


def compare() -> Scoreboard:
    parameters, (images, labels) = load_parameters(), load_digits()
    session, rival = InferenceSession(model_bytes(), threads=1), float_network(parameters)
    (logits,) = session.run(None, {"image": images})
    with threadpool_limits(1):
        pixels = images * np.float32(PIXEL_SCALE)
        codes, reals = {"image": images}, evaluate(rival, pixels)
        timings = []
        for name, node in NODES.items():
            ours = partial(part(node.inputs, [name]).run, None, {source: codes[source] for source in node.inputs})
            (codes[name],) = ours()
            theirs = partial(rival[name], *(reals[source] for source in node.inputs))
            timings.append(_race(node.operator, ours, theirs))
        rows = codes["embedding"]
        ours = partial(part(["embedding"], ["row_codes", "row_scales"]).run, None, {"embedding": rows})
        timings.append(_race("  its symmetric quantization", ours, partial(quantize_rows, rows)))
        ours = partial(session.run, None, {"image": images})
        timings.append(_race("the whole network", ours, partial(evaluate, rival, pixels)))

    int8_answers, float_answers = logits.argmax(axis=1), reals["logits"].argmax(axis=1)
    return Scoreboard(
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
