"""Keeps pickles free of the package's layout: they hold public names and plain, versioned state."""

from __future__ import annotations

import dataclasses
import inspect
import pickle
from typing import Any, TypeAlias, TypeVar

State: TypeAlias = tuple[int, dict[str, Any]]
Unversioned: TypeAlias = dict[str, Any] | tuple[dict[str, Any] | None, dict[str, Any]]
"""Python's default state, which release 0.1.0 wrote: an object's attributes, or those and its slots."""

FORMAT = 1
"""Raise it when a released state gains or changes an entry, so that older code refuses what it would misread."""

_Public = TypeVar("_Public")


def public(thing: _Public, package: str = "exact8") -> _Public:
    """Makes a class or function go by the package that exports it. A dataclass also gets versioned state."""
    if isinstance(thing, type):
        # Tools look a class's annotations up in its module, so resolve them while that is still the right one.
        if annotations := inspect.get_annotations(thing, eval_str=True):
            thing.__annotations__ = annotations
        if dataclasses.is_dataclass(thing):
            for name, method in (("__getstate__", _get_fields), ("__setstate__", _set_fields)):
                setattr(thing, name, method)
    thing.__module__ = package
    return thing


def versioned(entries: dict[str, Any]) -> State:
    return FORMAT, entries


def opened(state: State | Unversioned) -> State:
    """The format, which is 0 for unversioned state, and the entries."""
    if isinstance(state, dict):
        return 0, state
    first, entries = state
    if not isinstance(first, int):
        return 0, (first or {}) | entries
    if first > FORMAT:
        raise pickle.UnpicklingError(
            f"this pickle is from a newer exact8: its format is {first}, and this version reads up to {FORMAT}."
            " Upgrade exact8 to load it"
        )
    return first, entries


def _get_fields(self: Any) -> State:
    values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if hasattr(self, field.name)}
    return versioned(values | getattr(self, "__dict__", {}))


def _set_fields(self: Any, state: State | Unversioned) -> None:
    """A field that is newer than the pickle gets its default."""
    _, entries = opened(state)
    for field in dataclasses.fields(self):
        if field.name in entries:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if default is not dataclasses.MISSING:
            object.__setattr__(self, field.name, default)
    for name, value in entries.items():
        object.__setattr__(self, name, value)
