"""Generates seeded inputs. They are the same on every machine, which NumPy's generators do not promise."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from exact8.frontend.feeds import listed
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import Array, DType, Shape, is_float
from exact8.plan.memory import check_size
from exact8.quantizer.data import Preparation
from exact8.quantizer.data.arrays import spellings_of
from exact8.quantizer.data.samples import dtype_of
from exact8.session import InferenceSession

from .inputs import load_inputs

_SIZE = re.compile(r"(.+)=(\d{1,18}(?:,\d{1,18})*)", re.DOTALL)
_LENGTH, _CHANNELS, _SIDE = 128, 3, 224
_TOKENS = 100
"""Ids below this are in any vocabulary."""


def given_or_generated(
    session: InferenceSession,
    arguments: Sequence[str] | None,
    sizes: Sequence[str] | None,
    seed: int,
    how: Preparation,
) -> dict[str, Array]:
    """The inputs in the named files, and generated ones for the rest, whose named axes agree with them."""
    feeds, ports = load_inputs(session, arguments, how), session.get_inputs()
    missing = [port for port in ports if port.name not in feeds]
    axes, shapes = _parse_sizes(sizes or (), missing)
    shapes |= {name: array.shape for name, array in feeds.items()}
    for port in ports:
        for axis, size in zip(port.shape, shapes.get(port.name, ()), strict=False):
            if isinstance(axis, str):
                axes.setdefault(axis, size)
    for port in missing:
        dtype, shape = dtype_of(port), shapes.get(port.name) or _shape(port, axes)
        try:
            check_size(dtype, shape)
        except ValueError as error:
            raise ValueError(f"input {quoted(port.name)}: {error}") from None
        feeds[port.name] = np.asarray(_values(port.name.lower(), dtype, shape, f"{seed} {port.name}"), dtype, order="C")
    return feeds


def _parse_sizes(sizes: Sequence[str], ports: Sequence[NodeArg]) -> tuple[dict[str, int], dict[str, Shape]]:
    inputs = [port.name for port in ports]
    named_axes = dict.fromkeys(axis for port in ports for axis in port.shape if isinstance(axis, str))
    axes, shapes, spellings = {}, {}, spellings_of(inputs)
    for text in sizes:
        match = _SIZE.fullmatch(text)
        name, numbers = (match[1], tuple(map(int, match[2].split(",")))) if match else (None, ())
        if name in named_axes and len(numbers) == 1:
            axes[name] = numbers[0]
        elif name in spellings:
            shapes[spellings[name]] = numbers
        else:
            raise ValueError(
                f"--size {quoted(text)} is neither AXIS=N nor INPUT=N,N,...; the inputs to generate are"
                f" {listed(inputs)}, and their named axes are {listed(named_axes)}"
            )
    return axes, shapes


def _shape(port: NodeArg, axes: dict[str, int]) -> Shape:
    """Records the size that it gives to a named axis, for the other inputs that have it."""
    defaults = [1] + [_LENGTH] * len(port.shape)
    if len(port.shape) == 4:
        defaults = [1, _SIDE if port.shape[3] in (1, _CHANNELS) else _CHANNELS, _SIDE, _SIDE]
    return tuple(
        size if isinstance(size, int) else default if size is None else axes.setdefault(size, default)
        for size, default in zip(port.shape, defaults, strict=False)
    )


def _values(name: str, dtype: DType, shape: Shape, seed: str) -> Array:
    if "mask" in name or dtype.kind == "b":
        return np.ones(shape, dtype)
    if is_float(dtype):
        # A sum of four bytes is close to normal, and needs no library's logarithm.
        return np.asarray((random_bytes(seed, (4, *shape)).sum(0, np.float32) - 510) / np.float32(147.8))
    if dtype.itemsize == 1:
        return random_bytes(seed, shape).view(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    is_token = any(word in name for word in ("ids", "token")) and not any(word in name for word in ("type", "segment"))
    return np.asarray(1 + random_bytes(seed, shape) % (_TOKENS - 1)) if is_token else np.zeros(shape, dtype)


def random_bytes(seed: str, shape: Shape) -> Array:
    stream = hashlib.shake_128(seed.encode(errors="replace")).digest(math.prod(shape))
    return np.frombuffer(stream, np.uint8).reshape(shape).copy()


def batch_size(session: InferenceSession, feeds: Mapping[str, Array]) -> int:
    """The first axis of the first input that has several."""
    return next((len(feeds[port.name]) for port in session.get_inputs() if feeds[port.name].ndim > 1), 1)
