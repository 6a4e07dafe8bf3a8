"""Runs a model on all the samples in some files, and joins the results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import Array
from exact8.quantizer.data import Preparation, names_arrays
from exact8.quantizer.data.samples import fixed_size
from exact8.quantizer.result import tracked
from exact8.session import InferenceSession

from .inputs import announced_samples, load_inputs
from .progress import shown_progress


def run_all(session: InferenceSession, arguments: Sequence[str], how: Preparation) -> list[Array]:
    """Arrays make one feed, unless the model's fixed batch size says otherwise."""
    if names_arrays(arguments):
        feed = load_inputs(session, arguments, how)
        if len(feed) != len(session.get_inputs()) or not any(
            _is_other_batch(feed.get(port.name), port) for port in session.get_inputs()
        ):
            return session.run(None, feed)
    samples = announced_samples(session, arguments, how)
    with shown_progress() as progress:
        results = [session.run(None, feed) for feed in tracked(samples, len(samples), "Running", progress)]
    return [
        _joined(port.name, parts, samples.batch)[: len(samples.indices)]
        for port, parts in zip(session.get_outputs(), zip(*results, strict=True), strict=True)
    ]


def _is_other_batch(array: Array | None, port: NodeArg) -> bool:
    return array is not None and array.ndim == len(port.shape) > 1 and fixed_size(port, 0) not in (None, len(array))


def _joined(name: str, parts: Sequence[Array], batch: int) -> Array:
    """A row for each sample. Zeros fill up the shorter ones."""
    if any(part.shape[:1] != (batch,) for part in parts):
        if batch > 1:
            raise ValueError(f"output {quoted(name)} has no row for each sample, so batches cannot be joined")
        parts = [part[None] for part in parts]
    longest = np.max([part.shape for part in parts], axis=0)
    return np.concatenate([np.pad(part, [(0, gap) for gap in longest - part.shape]) for part in parts])
