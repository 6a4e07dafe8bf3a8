"""Turns an SSD's raw outputs into its best boxes."""

from __future__ import annotations

import math

import numpy as np

from exact8.graph.tracing.tensor import FLOAT32
from exact8.numerics import Array
from exact8.plan.memory import check_size

from ..model import Declaration, Operation
from .table import REAL, builtin

_exp = np.vectorize(lambda x: math.exp(min(x, 700)), otypes=[np.float64])
"""NumPy's own differs between CPUs."""


@builtin("custom TFLite_Detection_PostProcess", types=REAL, host=True)
def post_process(encodings: Array, scores: Array, anchors: Array, *, operation: Operation) -> list[Array]:
    """Boxes as [top, left, bottom, right], their classes and scores, and their number. Unused places hold zeros."""
    classes, most, per_box = (
        int(operation.option(name)) for name in ("num_classes", "max_detections", "max_classes_per_detection")
    )
    count, is_regular = len(anchors) if anchors.ndim == 2 else -1, operation.option("use_regular_nms")
    fits = encodings.shape[:-1] == scores.shape[:-1] == (1, count) and anchors.shape[1] == 4 <= encodings.shape[2]
    if not fits or not 0 <= scores.shape[2] - classes <= 1 or min(classes, per_box) < 1 or most < 0:
        raise ValueError(f"shapes {encodings.shape}, {scores.shape} and {anchors.shape} do not fit its options")
    check_size(FLOAT32, (most * per_box, 6))
    encodings, scores, anchors = (
        _real(each, operation.input(at)) for at, each in enumerate((encodings, scores, anchors))
    )
    scores, limit = scores[0, :, -classes:], int(operation.option("detections_per_class", 100)) if is_regular else most

    def suppressed(of_boxes: Array) -> list[int]:
        candidates = np.flatnonzero(of_boxes >= np.float32(operation.option("nms_score_threshold")))
        candidates = candidates[np.argsort(-of_boxes[candidates], kind="stable")]
        return _apart(boxes, candidates, np.float32(operation.option("nms_iou_threshold")), limit)

    boxes, found = _decoded(encodings[0, :, :4], anchors, operation), np.zeros((most * per_box, 6), FLOAT32)
    if is_regular:
        pairs = [(box, kind) for kind in range(classes) for box in suppressed(scores[:, kind])]
        best = dict(enumerate(sorted(pairs, key=lambda pair: -scores[pair])[:most]))
        total = len(best)
    else:
        total = len(chosen := suppressed(scores.max(1)))
        best = {
            at * per_box + rank: (box, int(kind))
            for at, box in enumerate(chosen)
            for rank, kind in enumerate(np.argsort(-scores[box], kind="stable")[:per_box])
        }
    for place, (box, kind) in best.items():
        found[place] = *boxes[box], kind, scores[box, kind]
    return [found[None, :, :4], found[None, :, 4], found[None, :, 5], np.array([total], FLOAT32)]


def _real(values: Array, declared: Declaration) -> Array:
    return values if values.dtype == FLOAT32 else (values.astype(FLOAT32) - declared.zero_point) * declared.scale


def _decoded(encodings: Array, anchors: Array, operation: Operation) -> Array:
    scales = np.array([operation.option(f"{axis}_scale") for axis in "yxhw"], np.float32)
    offsets, anchors = encodings.astype(np.float64) / scales, anchors.astype(np.float64)
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
    halves = (0.5 * _exp(offsets[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
    return np.hstack([centres - halves, centres + halves])


def _apart(boxes: Array, candidates: Array, most_overlap: np.float32, limit: int) -> list[int]:
    """In order, those that overlap no earlier one too much."""
    chosen: list[int] = []
    while len(candidates) and len(chosen) < limit:
        chosen.append(int(candidates[0]))
        first, others = boxes[candidates[0]], boxes[candidates[1:]]
        area, areas = (first[2:] - first[:2]).prod(), (others[:, 2:] - others[:, :2]).prod(1)
        shared = np.maximum(np.minimum(first[2:], others[:, 2:]) - np.maximum(first[:2], others[:, :2]), 0).prod(1)
        overlaps = np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)
        candidates = candidates[1:][~(overlaps > most_overlap)]
    return chosen
