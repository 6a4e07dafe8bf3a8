"""Loads a model's inputs from the files that are named on the command line."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from exact8.numerics import Array
from exact8.quantizer.data import Preparation, Samples, names_arrays, open_samples
from exact8.quantizer.data.arrays import stored_arrays
from exact8.session import InferenceSession

from .output import printable


def announced_samples(session: InferenceSession, arguments: Sequence[str], how: Preparation) -> Samples:
    """Says on standard error how they are prepared."""
    samples = open_samples(arguments, session.get_inputs(), how)
    for note in samples.notes:
        print(printable(note), file=sys.stderr)
    return samples


def load_inputs(session: InferenceSession, arguments: Sequence[str] | None, how: Preparation) -> dict[str, Array]:
    """Arrays as they are, or the first feed of images or text. The session checks the result."""
    if arguments and not names_arrays(arguments):
        return next(iter(announced_samples(session, arguments, how)))
    names = [port.name for port in session.get_inputs()]
    optional = [port.name for port in session.get_overridable_initializers()]
    return {name: array.whole() for name, array in stored_arrays(arguments or (), names, optional).items()}
