"""Checks a caller's inputs against a model's, accepting what ONNX Runtime accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from exact8.graph.model import Graph, ModelError, Port, quoted
from exact8.numerics import Array, with_plain_booleans

Conversion: TypeAlias = Callable[[Any, Port], Array]
"""From what a caller feeds to an aligned C-contiguous array that suits the port."""

_MAX_LISTED = 20


def listed(names: Iterable[object]) -> str:
    shown = [quoted(str(name)) for name in names]
    return ", ".join(shown[:_MAX_LISTED] + ["..."] * (len(shown) > _MAX_LISTED)) or "none"


def feedable(ports: Iterable[Port]) -> dict[str, Port]:
    """By name. Exporters also write an empty shape for an unknown one, so ONNX Runtime holds no feed to it."""
    return {port.name: replace(port, shape=port.shape or None) for port in ports}


def checked_array(value: object, port: Port) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif isinstance(value, list):
        try:
            array = np.array(value, port.dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise _fault(port, f"is a list that makes no array of {port.dtype}: {quoted(str(error))}") from None
    else:
        raise _fault(port, f"must be a NumPy array or a list, not {type(value).__name__}")

    if array.dtype != port.dtype and (array.dtype.isnative or array.dtype.newbyteorder() != port.dtype):
        raise _fault(port, f"must have dtype {port.dtype}, not {array.dtype}")
    if port.shape is not None and array.shape != port.shape and not fits(array.shape, port.shape):
        raise _fault(port, f"must have shape {list(port.shape)}, not {list(array.shape)}")
    try:
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            array = np.array(array, port.dtype, order="C")
        return with_plain_booleans(array)
    except MemoryError:
        raise _fault(port, f"of shape {list(array.shape)} is too large for memory") from None


def checked_feeds(
    feed: Mapping[str, Any], graph: Graph, ports: Mapping[str, Port], convert: Conversion = checked_array
) -> dict[str, Array]:
    """`ports` has the inputs and the overridable constants."""
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed must map input names to arrays, not be a {type(feed).__name__}")
    missing = [port.name for port in graph.inputs if port.name not in feed]
    unknown = [name for name in feed if name not in ports]
    if missing or unknown:
        faults = [
            f"{fault} {listed(names)}" for fault, names in (("lacks", missing), ("has unknown", unknown)) if names
        ]
        inputs = listed(port.name for port in graph.inputs)
        raise ModelError(f"input_feed {' and '.join(faults)}; the model's inputs are {inputs}")
    return {name: convert(value, ports[name]) for name, value in feed.items()}


def fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared, strict=True)
    )


def _fault(port: Port, fault: str) -> ModelError:
    return ModelError(f"input {quoted(port.name)} {fault}")
