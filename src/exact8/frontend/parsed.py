"""What a reader makes of a model."""

from __future__ import annotations

from dataclasses import dataclass, field

from exact8.graph.model import Graph, Port
from exact8.pickling import public


@public
@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedModel:
    graph: Graph
    overridable: list[Port] = field(default_factory=list)
    """The constants that a caller may feed instead."""
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
