"""Reads a float model, and refuses what cannot be quantized."""

from __future__ import annotations

import os
from pathlib import Path

from exact8.frontend.parsed import ParsedModel
from exact8.frontend.source import ModelLike, open_source
from exact8.graph.allocation import reports_failed_allocations
from exact8.graph.model import Graph, ModelError, all_nodes, quoted
from exact8.graph.running.engine import Engine
from exact8.onnx.reader import read_model

from .writing import data_path

_QUANTIZED_MARKS = (
    "QuantizeLinear", "Dequantize", "QLinear", "Integer", "DynamicQuantize", "QGemm", "QAttention", "QEmbed", "NBits",
    "BlockQuantized",
)  # fmt: skip


@reports_failed_allocations
def load(model: ModelLike, destination: Path) -> ParsedModel:
    """Also checks that writing `destination` would harm none of the model's files."""
    source = open_source(model)
    loaded = read_model(source)
    files = [Path(model)] if isinstance(model, str | os.PathLike) else []
    for written in (destination, data_path(destination)):
        if written.exists() and any(map(written.samefile, [*files, *source.external_files])):
            raise ValueError(f"destination {quoted(str(written))} is a file of the source model: choose another")
    for node in all_nodes(loaded.graph):
        if any(mark in node.op for mark in _QUANTIZED_MARKS):
            raise ModelError(f"{source.label} is already quantized, as {node} shows: start from the float model")
    return loaded


@reports_failed_allocations
def engine_for(graph: Graph, threads: int) -> Engine:
    """It refuses a graph that is damaged or not supported."""
    return Engine(graph, threads)
