"""Loads a model's inputs from the files that are named on the command line."""

from __future__ import annotations

from collections.abc import Sequence

from exact8.numerics import Array
from exact8.quantizer.data import Preparation, names_arrays, open_samples
from exact8.quantizer.data.arrays import stored_arrays
from exact8.session import InferenceSession


def load_inputs(session: InferenceSession, arguments: Sequence[str] | None, how: Preparation) -> dict[str, Array]:
    """Arrays as they are, or the first feed of images or text. The session checks the result."""
    if arguments and not names_arrays(arguments):
        return next(iter(open_samples(arguments, session.get_inputs(), how)))
    names = [port.name for port in session.get_inputs()]
    optional = [port.name for port in session.get_overridable_initializers()]
    return {name: array.whole() for name, array in stored_arrays(arguments or (), names, optional).items()}
