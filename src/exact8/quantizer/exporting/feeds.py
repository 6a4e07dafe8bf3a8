"""Calibration data as PyTorch's users have it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from exact8.graph.model import quoted
from exact8.numerics import Array


def as_feeds(samples: Iterable[Any], input_names: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Each sample is a batch: a tensor, a tuple or list in the order of the inputs, or a mapping by their names.

    Further tensors of a tuple, and other keys of a mapping, are taken for labels and dropped. So is whatever else a
    tuple holds.
    """
    if is_tensor(samples) or isinstance(samples, Mapping):
        raise TypeError("calibration must yield batches: put a single one in a list")
    return (_feed(sample, input_names, f"calibration item {index}") for index, sample in enumerate(samples))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _feed(sample: Any, names: Sequence[str], subject: str) -> dict[str, Array]:
    if isinstance(sample, tuple | list) and sample and isinstance(sample[0], Mapping):
        sample = sample[0]
    if is_tensor(sample):
        sample = [sample]
    if isinstance(sample, tuple | list):
        sample = dict(zip(names, filter(is_tensor, sample), strict=False))
    if not isinstance(sample, Mapping):
        raise TypeError(f"{subject} must be a tensor, a tuple or a dict, not {type(sample).__name__}")
    if missing := [name for name in names if name not in sample]:
        raise ValueError(f"{subject} has no tensor for the input {quoted(missing[0])}")
    return {name: _array(sample[name], f"{quoted(name)} of {subject}") for name in names}


def _array(value: Any, subject: str) -> Array:
    """Floats become float32, as an exported module's inputs are."""
    if is_tensor(value) and not isinstance(value, np.ndarray):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{subject} has rows of different lengths: pad them") from None
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
