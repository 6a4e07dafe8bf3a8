"""What quantizing reports: its progress, and what became of each layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

from exact8.pickling import public
from exact8.progress import Progress

Scheme: TypeAlias = Literal["static", "per-row", "embedding", "weights only", "4-bit blocks", "8-bit blocks", "float"]
_Item = TypeVar("_Item")


@public
@dataclass(frozen=True)
class LayerResult:
    name: str
    op: str
    scheme: Scheme
    reason: str = ""
    """Why it stayed in float."""


@public
@dataclass(frozen=True)
class QuantizationResult:
    path: Path
    layers: tuple[LayerResult, ...]
    feeds: int
    """How many it was calibrated on."""
    goal_met: bool | None = None
    """None without a goal. If False, every layer that can be is in int8, as it would be without one."""
    sqnr: float | None = None
    """With `min_sqnr`: the written model's worst output on the calibration data, in decibels."""
    drop: float | None = None
    """With `metric`: the float model's score less the written model's."""
    divergence: float | None = None
    """Of a language model: the mean KL divergence from the float model's next token, in nats."""
    top1_agreement: float | None = None
    """Of a language model: how often its likeliest next token is the float model's."""
    warnings: tuple[str, ...] = ()
    """Sentences that say what is poor about the result, and which layers are to blame."""


def tracked(items: Iterable[_Item], total: int, stage: str, progress: Progress) -> Iterator[_Item]:
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
