"""The results of a comparison. An SQNR is the float signal's power over the error's, in decibels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

FLOAT, UNMATCHED = "float", "not found"
WORST_LAYERS = 5
"""How many get histograms."""


@dataclass(frozen=True)
class ModelFacts:
    path: str
    bytes: int
    """With its external data."""
    seconds: float
    """The median time of the first feed."""


@dataclass(frozen=True)
class OutputError:
    name: str
    sqnr: float
    max_error: float
    cosine: float | None
    """The mean over the vectors along the last axis."""
    top1_agreement: float | None
    """For an output of shape [batch, classes], and for a language model's logits."""
    worst_group_sqnr: float
    """Of its worst group of channels, which may be much quieter than the others."""
    divergence: float | None
    """For a language model's logits: the mean KL divergence of the next token, in nats."""


@dataclass(frozen=True)
class TensorHistogram:
    role: str
    low: float
    high: float
    counts: list[int]
    int8_range: tuple[float, float] | None
    """What the codes can stand for, where the file fixes one scale for the tensor."""


@dataclass(frozen=True)
class LayerError:
    name: str
    op: str
    scheme: str
    reason: str
    """Why it is in float or has no figures."""
    own_sqnr: float | None
    """Of the layer alone, given the float model's inputs to it."""
    accumulated_sqnr: float | None
    histograms: list[TensorHistogram] = field(default_factory=list)
    """Of the float model's values, for the worst layers only."""


@dataclass(frozen=True)
class Saturation:
    node: str
    pairs: int
    total_pairs: int


@dataclass(frozen=True)
class Comparison:
    float_model: ModelFacts
    int8_model: ModelFacts
    isa: str
    threads: int
    feeds: int
    shapes: dict[str, list[int]]
    """Of the first feed."""
    outputs: list[OutputError]
    layers: list[LayerError]
    saturation: list[Saturation]
    time_shares: dict[str, float]
    """Of the int8 model's run, by the kind of kernel."""
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    """What is poor about the result."""

    def with_float_path(self, path: str) -> Comparison:
        """For a float file that was a temporary export of this."""
        return replace(self, float_model=replace(self.float_model, path=path))

    def worst_layers(self, count: int) -> list[LayerError]:
        measured = [layer for layer in self.layers if layer.scheme != FLOAT and layer.own_sqnr is not None]
        return sorted(measured, key=lambda layer: layer.own_sqnr or 0.0)[:count]
