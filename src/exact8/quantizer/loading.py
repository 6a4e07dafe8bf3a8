"""Reads a float model, and refuses what cannot be quantized."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from onnx import version_converter

from exact8.frontend.parsed import ParsedModel
from exact8.frontend.source import ModelLike, open_source
from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import Graph, ModelError, quoted
from exact8.graph.running.engine import Engine
from exact8.onnx.reader import read_graph, read_model
from exact8.runtime import resolve_threads

from .editing import nested_graphs, opsets_of, standard_opset
from .writing import to_proto

_PER_CHANNEL_OPSET = 13
_QUANTIZED_MARKS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "QLinear",
    "Integer",
    "DynamicQuantize",
    "QGemm",
    "QAttention",
)


@reports_failed_allocations
def load(model: ModelLike, destination: Path) -> ParsedModel:
    """Also checks that writing `destination` would harm none of the model's files."""
    source = open_source(model)
    loaded = read_model(source)
    files = [Path(model)] if isinstance(model, str | os.PathLike) else []
    if destination.exists() and any(map(destination.samefile, [*files, *source.external_files])):
        raise ValueError(f"destination {quoted(str(destination))} is a file of the source model: choose another")
    for node in (node for graph in nested_graphs(loaded.graph) for node in graph.nodes):
        if any(mark in node.op for mark in _QUANTIZED_MARKS):
            raise ModelError(f"{source.label} is already quantized, as {node} shows: start from the float model")
        if node.op.startswith("exact8."):  # The reader's own form of a sequence, which no file can hold.
            raise ModelError(
                f"{source.label} has a sequence whose length depends on a run, at node {quoted(node.name)}, and"
                " cannot be quantized: export it with Split or Slice there"
            )
    opsets = opsets_of(loaded.graph)
    if len(dict(opsets)) < len(opsets):
        raise ModelError(f"{source.label} has functions of another opset than its own, which cannot share one graph")
    return loaded


@reports_failed_allocations
def engine_for(graph: Graph) -> Engine:
    """It refuses a graph that is damaged or not supported."""
    return Engine(graph, resolve_threads(None))


def with_per_channel_opset(graph: Graph) -> Graph:
    """DequantizeLinear has an axis only from opset 13 on."""
    if standard_opset(graph) >= _PER_CHANNEL_OPSET:
        return graph
    try:
        converted = version_converter.convert_version(to_proto(graph), _PER_CHANNEL_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"per-channel convolutions need opset {_PER_CHANNEL_OPSET}, and the model cannot be converted to it:"
            f" {quoted(str(error), limit=400)}"
        ) from None
    return replace(read_graph(converted), inputs=graph.inputs, outputs=graph.outputs)
