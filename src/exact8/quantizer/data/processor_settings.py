"""Reads the settings of a model's image processor, and refuses those that are not safe to hand to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from exact8.generation.folder import ModelFolder
from exact8.graph.model import ModelError, quoted

from .image_files import MAX_SIDE

_OWN_FILE, _SHARED_FILE = "preprocessor_config.json", "processor_config.json"
_NAMES = ("image_processor_type", "feature_extractor_type")
_OLD_SPELLINGS = {"do_flip_channels": "do_flip_channel_order"}
# These are about labels, bookkeeping, or the layout of arrays, which the model's input decides.
_NOT_ABOUT_PIXELS = frozenset({
    *_NAMES, "auto_map", "processor_class", "transformers_version", "format", "reduce_labels", "do_reduce_labels",
    "do_convert_annotations", "ignore_index", "num_labels", "return_segmentation_masks", "return_attention_mask",
    "do_convert_rgb", "data_format", "input_data_format", "return_tensors", "device", "disable_grouping",
})  # fmt: skip
_LEAST_CROP = 0.25


@dataclass(frozen=True)
class ProcessorSettings:
    folder: ModelFolder
    file: str
    name: str | None
    """Of the processor's class. Older files leave that to the type of the model."""
    model_type: str | None
    values: dict[str, Any]
    """Only numbers and switches, alone or in lists and objects. So none names a file or a program."""

    def refusal(self, problem: str) -> ModelError:
        return _refusal(self.folder, self.file, problem)


def read_processor_settings(folder: ModelFolder) -> ProcessorSettings | None:
    """As in transformers, a processor that is nested in the shared file comes first."""
    file, entries = _SHARED_FILE, (folder.settings(_SHARED_FILE) or {}).get("image_processor")
    if entries is None:
        file, entries = _OWN_FILE, folder.settings(_OWN_FILE)
    if entries is None:
        return None
    if not isinstance(entries, dict):
        raise folder.error(file, "is damaged: its image_processor is not a JSON object")
    if any(loader in str(entries.get("auto_map")) for loader in ("AutoImageProcessor", "AutoFeatureExtractor")):
        raise _refusal(folder, file, "names code of its own in auto_map, which is never run")
    values = {
        _OLD_SPELLINGS.get(key) or key: value
        for key, value in entries.items()
        if key not in _NOT_ABOUT_PIXELS and not key.startswith("_") and value is not None
    }
    for key, value in values.items():
        if problem := _problem(key, value):
            raise _refusal(folder, file, f"sets {quoted(key)} to {quoted(str(value))}, {problem}")
    config = {} if any(map(entries.get, _NAMES)) else folder.settings("config.json") or {}
    name, model_type = next(filter(None, map((config | entries).get, _NAMES)), None), config.get("model_type")
    return ProcessorSettings(folder, file, name and str(name), model_type and str(model_type), values)


def _problem(key: str, value: Any) -> str | None:
    numbers = list(_leaves(value))
    if not all(isinstance(number, int | float) for number in numbers):
        return "which is not a number or a switch"
    if not all(abs(number) <= MAX_SIDE for number in numbers):
        return f"which is beyond the limit of {MAX_SIDE}"
    if key == "crop_pct" and any(number < _LEAST_CROP for number in numbers):
        return f"which is below the limit of {_LEAST_CROP}"
    if key in ("size", "crop_size", "size_divisor", "image_std") and any(number <= 0 for number in numbers):
        return "which is not positive"
    return None


def _leaves(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif item is not None:
            yield item


def _refusal(folder: ModelFolder, file: str, problem: str) -> ModelError:
    return folder.error(file, f"{problem}: prepare the images yourself, and save them as arrays in an .npy file")
