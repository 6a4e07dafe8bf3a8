"""Runs one operator on arrays, as a graph of one node whose inputs are all fed."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from exact8.graph.allocation import reports_failed_allocations
from exact8.isa import current_isa
from exact8.numerics import DType
from exact8.runtime import resolve_threads

from .arrays import input_array
from .schema import Schema, schema_of

if TYPE_CHECKING:
    from exact8.graph.running.engine import Engine

Result = TypeVar("Result")

_KEPT_ENGINES = 64


@reports_failed_allocations
def run(function: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    schema = schema_of(function)
    feeds = {str(at): input_array(name, value) for at, (name, value) in enumerate(schema.flatten(arguments))}
    attributes, dtypes = schema.node_attributes(arguments), tuple([array.dtype for array in feeds.values()])
    engine = _engine(schema, tuple(attributes.items()), dtypes, resolve_threads(None), current_isa().name)
    try:
        result: Result = schema.result(*engine.run(feeds))
    except ValueError as error:
        if isinstance(error.__cause__, TypeError):
            raise TypeError(str(error)) from None
        raise
    return result


@functools.lru_cache(_KEPT_ENGINES)
def _engine(
    schema: Schema, attributes: tuple[tuple[str, Hashable], ...], dtypes: tuple[DType, ...], threads: int, _isa: str
) -> Engine:
    # Imported on first use, so that `import exact8` stays light.
    from exact8.graph.model import Graph, Node, Port
    from exact8.graph.running.engine import Engine

    importlib.import_module(".operators", __package__)
    inputs = [Port(str(at), dtype, None) for at, dtype in enumerate(dtypes)]
    node = Node(f"tf.{schema.name}", schema.name, [port.name for port in inputs], [*schema.outputs], dict(attributes))
    return Engine(Graph([node], {}, inputs, [Port(name, None, None) for name in schema.outputs]), threads)
