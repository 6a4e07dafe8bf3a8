"""Runs an exported file beside PyTorch. A trace keeps whatever Python decided for its example, and says nothing."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from exact8.graph.model import ModelError, quoted
from exact8.numerics import Array
from exact8.session import InferenceSession

from .subject import Axes, Subject, Trial
from .tracing import trace

_TOLERANCE = 2e-3
"""Of an output's largest value. Another order of float32 sums stays far below it."""


class Checker:
    def __init__(self, path: Path) -> None:
        self._session = InferenceSession(path)

    def fault(self, trial: Trial) -> str | None:
        """How the file departs from PyTorch, if it does."""
        feed = {port.name: trial.inputs[port.name].numpy() for port in self._session.get_inputs()}
        try:
            results = self._session.run(list(trial.outputs), feed)
        except ModelError as error:
            return str(error)
        for (name, expected), result in zip(trial.outputs.items(), results, strict=True):
            if difference := _difference(np.asarray(result), expected.numpy()):
                return f"its output {quoted(name)} {difference}"
        return None

    def require(self, trial: Trial, problem: str) -> None:
        if fault := self.fault(trial):
            name, tensor = next(iter(trial.inputs.items()))
            raise ModelError(f"{problem}: with {quoted(name)} of shape {list(tensor.shape)}, {fault}")


def checked_trace(subject: Subject, trials: Sequence[Trial], axes: Axes, path: Path) -> Checker:
    """Checks only the first trial, which is the one that is traced."""
    trace(subject, trials, axes, path)
    checker = Checker(path)
    checker.require(trials[0], "its export does not match PyTorch")
    return checker


def export_open(subject: Subject, trials: Sequence[Trial], axes: Axes, path: Path) -> None:
    """Refuses a model whose file is wrong in any trial."""
    checker = checked_trace(subject, trials, axes, path)
    for trial in trials[1:]:
        checker.require(trial, "its export holds only for the size that it was traced with")


def _difference(result: Array, expected: Array) -> str | None:
    if result.shape != expected.shape:
        return f"has the shape {list(result.shape)}, and in PyTorch {list(expected.shape)}"
    if expected.dtype.kind != "f":
        return None if np.array_equal(result, expected) else "has other values than in PyTorch"
    # The values with which models mask their scores would hide any error.
    largest = np.abs(expected[np.abs(expected) < 1e30]).max(initial=0)
    is_close = np.allclose(result, expected, rtol=1e-5, atol=_TOLERANCE * largest + 1e-7, equal_nan=True)
    return None if is_close else "has other values than in PyTorch"
