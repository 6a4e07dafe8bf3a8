"""Layers with a large map between them, like a convolution and its pooling, run together, a few lines at a time."""

from __future__ import annotations

import math

from exact8.kernels.conv.winograd import WinogradWeights
from exact8.kernels.matmul.operands import RightOperand
from exact8.sizes import same, typical

from ..operations import Banded, Convolution, PlanOperation, Windowed
from .dataflow import Dataflow

# A smaller map of one image stays in the second-level cache anyway, as the weights of a chain must.
_MIN_MAP_BYTES, _MAX_WEIGHT_BYTES = 256 << 10, 256 << 10


def in_bands(reader: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    if not isinstance(reader, Windowed) or not isinstance(writer := flow.producer(reader.images), Windowed | Banded):
        return None
    members, between = (*(writer.members if isinstance(writer, Banded) else [writer]), reader), reader.images
    is_large = math.prod(map(typical, between.shape[1:])) * between.dtype.itemsize >= _MIN_MAP_BYTES
    if not is_large or same(between.shape[1], 1) or not flow.is_read_once(between) or not flow.is_movable(between):
        return None
    if sum(map(_weight_bytes, members)) > _MAX_WEIGHT_BYTES:
        return None
    return Banded(members, stage=reader.stage, origin=reader.origin, why_float=reader.why_float or writer.why_float)


def _weight_bytes(member: Windowed) -> float:
    if not isinstance(member, Convolution):
        return 0
    if isinstance(member.filters, WinogradWeights):  # Each band would transform them again.
        return math.inf
    return typical((member.filters.weights if isinstance(member.filters, RightOperand) else member.filters).nbytes)
