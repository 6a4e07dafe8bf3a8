"""Finds the axes of a module's inputs that can stay open, by trying other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from exact8.graph.model import ModelError

from .checking import checked_trace
from .subject import BATCH, Axes, Subject, Tensors, Trial

_Place: TypeAlias = tuple[str, int]
"""An input and one of its axes."""


class _OpenAxis(NamedTuple):
    name: str
    places: list[_Place]
    trials: list[Trial]


def export_with_allowed_axes(subject: Subject, example: Trial, path: Path) -> None:
    """An axis stays open if the module takes other sizes there, and the file then gives the module's results."""
    found = list(_allowed_axes(subject, example))
    other_values = _trial_like(subject, example, _with_other_values(example.inputs))
    while True:
        trials = [example, *(trial for axis in found for trial in axis.trials)]
        try:
            checker = checked_trace(subject, trials, _by_input(found), path)
        except ModelError:  # Some operators, such as adaptive pooling, can be exported only for known sizes.
            if not found:
                raise
            found = found[:1] if len(found) > 1 else []
            continue
        sound = [axis for axis in found if not any(map(checker.fault, axis.trials))]
        if len(sound) == len(found):
            break
        found = sound
    if other_values:
        checker.require(other_values, "its export holds only for the values of example_inputs, as when `if` tests one")


def _allowed_axes(subject: Subject, example: Trial) -> Iterator[_OpenAxis]:
    left = {(name, axis): size for name, tensor in example.inputs.items() for axis, size in enumerate(tensor.shape)}
    first = next(iter(left), None)
    for place, size in list(left.items()):
        if place not in left or not size:
            continue
        equal = [other for other in left if left[other] == size]
        aligned = [other for other in equal if other[1] == place[1]]
        pairs = [[place, other] for other in equal if other != place]
        # Together first: one alone may seem free only because the module broadcasts or pads the others.
        for places in map(list, dict.fromkeys(map(tuple, [aligned, [place], equal, *pairs]))):
            resized = (
                _resized(example.inputs, places, other) for other in sorted({size // 2, size + 1, 2 * size} - {0})
            )
            if trials := list(filter(None, (_trial_like(subject, example, inputs) for inputs in resized))):
                yield _OpenAxis(BATCH if place == first else f"{place[0]}_axis_{place[1]}", places, trials)
                left = {other: left[other] for other in left if other not in places}
                break


def _trial_like(subject: Subject, example: Trial, inputs: Tensors) -> Trial | None:
    trial = subject.trial_if_allowed(inputs)
    return trial if trial and trial.outputs.keys() == example.outputs.keys() else None


def _resized(inputs: Tensors, places: list[_Place], size: int) -> Tensors:
    """It repeats the example's values, since no others are known to be valid."""
    import torch

    resized = dict(inputs)
    for name, axis in places:
        resized[name] = resized[name].index_select(axis, torch.arange(size) % resized[name].shape[axis])
    return resized


def _with_other_values(inputs: Tensors) -> Tensors:
    return {
        name: -tensor if tensor.is_floating_point() else tensor.flip(list(range(min(tensor.ndim, 1))))
        for name, tensor in inputs.items()
    }


def _by_input(found: list[_OpenAxis]) -> Axes:
    axes: dict[str, Mapping[int, str]] = {}
    for label, places, _ in found:
        for name, axis in places:
            axes[name] = {**axes.get(name, {}), axis: label}
    return axes
