"""Loads a model's inputs from the files that are named on the command line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from exact8.graph.model import quoted
from exact8.numerics import Array
from exact8.quantizer.data import Preparation, names_arrays, open_samples
from exact8.quantizer.data.arrays import stored_arrays
from exact8.session import InferenceSession

_SIDES = re.compile(r"(\d{1,9})(?:[x,](\d{1,9}))?")


def load_inputs(session: InferenceSession, arguments: Sequence[str] | None, how: Preparation) -> dict[str, Array]:
    """Arrays as they are, or the first feed of images or text. The session checks the result."""
    if arguments and not names_arrays(arguments):
        return next(iter(open_samples(arguments, session.get_inputs(), how)))
    names = [port.name for port in session.get_inputs()]
    optional = [port.name for port in session.get_overridable_initializers()]
    return {name: array.whole() for name, array in stored_arrays(arguments or (), names, optional).items()}


def preparation(
    model: Path, size: str | None, mean: str | None, std: str | None, tokenizer: Path | None, max_tokens: int | None
) -> Preparation:
    sides = None
    if size is not None:
        if not (match := _SIDES.fullmatch(size)):
            raise ValueError(f"--image-size {quoted(size)} is neither SIDE nor HEIGHTxWIDTH")
        sides = int(match[1]), int(match[2] or match[1])
    return Preparation(model, sides, _numbers("--mean", mean), _numbers("--std", std), tokenizer, max_tokens)


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} {quoted(str(text))} is not a number, or numbers with commas between") from None
