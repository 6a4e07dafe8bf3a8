"""Layers with a large map between them, like a convolution and its pooling, run together, a few lines at a time."""

from __future__ import annotations

import math

from exact8.kernels.conv.winograd import WinogradWeights
from exact8.kernels.matmul.operands import RightOperand
from exact8.sizes import is_open, same, typical

from ..operations import Banded, Convolution, PlanOperation, Windowed
from .dataflow import Dataflow

# A smaller map of one image stays in the second-level cache anyway, as the weights of a chain must.
_MIN_MAP_BYTES, _MAX_WEIGHT_BYTES = 256 << 10, 256 << 10
# A thread that starts in mid-image computes all that its first band reads, and holds it in the cache.
_MAX_MEMBERS, _MAX_BAND_LINES, _MAX_BAND_BYTES = 16, 32, 4 << 20


def in_bands(reader: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    if not isinstance(reader, Windowed) or not isinstance(writer := flow.producer(reader.images), Windowed | Banded):
        return None
    members, between = (*(writer.members if isinstance(writer, Banded) else [writer]), reader), reader.images
    is_large = math.prod(map(typical, between.shape[1:])) * between.dtype.itemsize >= _MIN_MAP_BYTES
    if not is_large or same(between.shape[1], 1) or not flow.is_read_once(between) or not flow.is_movable(between):
        return None
    if sum(map(_weight_bytes, members)) > _MAX_WEIGHT_BYTES or not _has_thin_bands(members):
        return None
    return Banded(members, stage=reader.stage, origin=reader.origin, why_float=reader.why_float or writer.why_float)


def _has_thin_bands(members: tuple[Windowed, ...]) -> bool:
    lines, size = 2, 0
    for member in members[:0:-1]:
        if is_open(lines := (lines - 1) * member.window.y.stride + member.window.y.span):
            return False
        size += lines * typical(member.images.strides[1])
    return len(members) <= _MAX_MEMBERS and lines <= _MAX_BAND_LINES and size <= _MAX_BAND_BYTES


def _weight_bytes(member: Windowed) -> float:
    if not isinstance(member, Convolution):
        return 0
    if isinstance(member.filters, WinogradWeights):  # Each band would transform them again.
        return math.inf
    return typical((member.filters.weights if isinstance(member.filters, RightOperand) else member.filters).nbytes)
