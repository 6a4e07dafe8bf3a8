"""The outputs of a transformers model that its file gets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exact8.graph.model import ModelError

from .pretrained import MODULE_ADVICE
from .subject import Tensors

_OF_HEADS = (
    "logits", "start_logits", "end_logits", "prediction_logits", "seq_relationship_logits", "pred_boxes", "pred_masks",
    "class_queries_logits", "masks_queries_logits", "predicted_depth", "reconstruction", "heatmaps", "text_embeds",
    "image_embeds",
)  # fmt: skip


def head_outputs(result: Mapping[str, Any], *, wants_pooled: bool) -> Tensors:
    """Those of its head, or else its features."""
    features = ("last_hidden_state", "pooler_output") if wants_pooled else ("last_hidden_state",)
    for names in (_OF_HEADS, features, ("pooler_output",)):
        if found := {name: result[name] for name in names if result.get(name) is not None}:
            return found
    raise ModelError(f"it has none of the usual outputs, but {', '.join(result)}: {MODULE_ADVICE}")
