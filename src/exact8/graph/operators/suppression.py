"""NonMaxSuppression, in NumPy. Boxes are compared a block at a time, so memory does not grow with their square."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..registry import operator
from ..tracing.tensor import FLOAT32, INT64
from .shape import scalar

_BLOCK = 128
_KEPT_AT_ONCE = 512


@operator("NonMaxSuppression", host=True)
def non_max_suppression(
    boxes: Array, scores: Array, max_output_boxes_per_class: Array | None = None, iou_threshold: Array | None = None,
    score_threshold: Array | None = None, *, center_point_box: int = 0,
) -> Array:  # fmt: skip
    """Of boxes with equal scores, the first is preferred."""
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    if boxes.dtype != FLOAT32 or scores.dtype != FLOAT32:
        raise TypeError(f"boxes and scores must be float32, not {boxes.dtype} and {scores.dtype}")
    limit = (
        0 if max_output_boxes_per_class is None else scalar("max_output_boxes_per_class", max_output_boxes_per_class)
    )
    overlap = 0.0 if iou_threshold is None else scalar("iou_threshold", iou_threshold)
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold is {overlap}, and must be from 0 to 1")
    limit = min(max(int(limit), 0), scores.shape[2])
    check_size(INT64, (*scores.shape[:2], limit, 3))
    selected = [np.zeros((0, 3), INT64)]
    if limit:
        extents = _extents(boxes, is_centred=bool(center_point_box))
        passes = ~np.isnan(scores) if score_threshold is None else scores > scalar("score_threshold", score_threshold)
        for image, label in np.argwhere(passes.any(-1)):
            candidates = np.flatnonzero(passes[image, label])
            ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
            kept = _survivors(extents[:, image], ranked, limit, overlap)
            selected.append(np.stack(np.broadcast_arrays(image, label, kept), -1))
    return np.concatenate(selected)


def _extents(boxes: Array, *, is_centred: bool) -> Array:
    """[5, images, boxes]: the low corner, the high corner and the area."""
    first, second = np.split(np.moveaxis(boxes, -1, 0), 2)
    if is_centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    return np.array([*low, *high, (high[0] - low[0]) * (high[1] - low[1])])


def _overlaps(a: Array, b: Array, threshold: float) -> Array:
    """Whether the intersection over the union is above the threshold, for each box of `a` with each of `b`."""
    height, width = (
        np.maximum(np.minimum.outer(a[axis + 2], b[axis + 2]) - np.maximum.outer(a[axis], b[axis]), 0)
        for axis in (0, 1)
    )
    intersection = height * width
    return np.asarray(intersection / (np.add.outer(a[4], b[4]) - intersection) > threshold)


def _survivors(extents: Array, ranked: Array, limit: int, threshold: float) -> Array:
    kept, count = np.empty(limit, INT64), 0
    for start in range(0, ranked.size, _BLOCK):
        block = ranked[start : start + _BLOCK]
        for first in range(0, count, _KEPT_AT_ONCE):
            earlier = extents.take(kept[first : min(first + _KEPT_AT_ONCE, count)], 1)
            block = block[~_overlaps(extents.take(block, 1), earlier, threshold).any(1)]
        rivals = extents.take(block, 1)
        suppresses, is_alive = np.triu(_overlaps(rivals, rivals, threshold), 1), np.ones(block.size, bool)
        for index in np.flatnonzero(suppresses.any(1)):
            if is_alive[index]:
                is_alive &= ~suppresses[index]
        block = block[is_alive][: limit - count]
        kept[count : count + block.size] = block
        count += block.size
        if count == limit:
            break
    return kept[:count]
