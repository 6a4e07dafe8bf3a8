"""Lets a command take related options as one dataclass, which Typer cannot do itself."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: the fields of each dataclass parameter stand in its place."""
    own = _parameters(command)
    groups = {each.name: _parameters(each.annotation) for each in own if dataclasses.is_dataclass(each.annotation)}
    spread = [field for each in own for field in groups.get(each.name, [each])]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for each in own:
            if each.name in groups:
                values[each.name] = each.annotation(*(values.pop(field.name) for field in groups[each.name]))
        command(**values)

    call.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in spread}
    return call


def _parameters(function_or_class: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function_or_class, eval_str=True).parameters.values()
    return [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
