"""Exports a model that reads images."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exact8.graph.model import ModelError

from .checking import export_open
from .heads import head_outputs
from .quiet import failing_as
from .subject import BATCH, Subject, Tensors

_USUAL_SIDE = 224
_PIXELS = "pixel_values"


def export_image_model(model: Any, processor: dict[str, Any], path: Path) -> None:
    """Height and width stay open if the file is right at other sizes. Otherwise they are the processor's."""
    import torch

    config = model.config
    channels = getattr(config, "num_channels", None) or 3

    def inputs(batch: int, height: int, width: int) -> Tensors:
        return {_PIXELS: torch.randn(batch, channels, height, width, generator=torch.Generator().manual_seed(batch))}

    subject = Subject(model, lambda fresh, given: head_outputs(fresh(**given, return_dict=True), wants_pooled=True))
    sizes = list(dict.fromkeys(_stated_sizes(config, processor)))
    example = next(filter(None, (subject.trial_if_allowed(inputs(2, *size)) for size in sizes)), None)
    with failing_as("it fails in PyTorch"):
        example = example or subject.trial(inputs(2, *sizes[0]))
        height, width = example.inputs[_PIXELS].shape[2:]
        trials = [example, subject.trial(inputs(1, height, width))]
    # Sizes that strides divide, and sizes that they do not, for which a model may pad.
    others = [inputs(3, height + 32, width + 64), inputs(1, height + 13, max(width - 27, width // 2 + 1))]
    resized = [subject.trial_if_allowed(each) for each in others]
    if resized[0]:
        try:
            axes = {_PIXELS: {0: BATCH, 2: "height", 3: "width"}}
            return export_open(subject, [*trials, *filter(None, resized)], axes, path)
        except MemoryError:
            raise
        except ModelError:
            pass  # It may yet hold at one size.
    return export_open(subject, trials, {_PIXELS: {0: BATCH}}, path)


def _stated_sizes(config: Any, processor: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """The likeliest first."""
    cropped = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    for size in (cropped, processor.get("size"), getattr(config, "image_size", None), _USUAL_SIDE):
        match size:
            case int(side) | {"shortest_edge": int(side)} if side > 0:
                yield side, side
            case [int(height), int(width)] | {"height": int(height), "width": int(width)} if min(height, width) > 0:
                yield height, width
