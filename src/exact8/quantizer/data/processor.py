"""Runs a model's image processor in transformers, with Pillow and NumPy, and finds out what it does."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from exact8.extras import optional_module
from exact8.graph.model import quoted
from exact8.numerics import Array

from .image_files import MAX_SIDE, pillow
from .processor_settings import ProcessorSettings

_PLAIN = "ViTImageProcessor"
"""It only resizes, rescales and normalises, so it stands in where a file names no processor."""
_TORCHVISION_BASES = {"TorchvisionBackend", "BaseImageProcessorFast"}
_SIZING_STEPS = ("do_resize", "do_center_crop", "do_pad")
# Every processor accepts these settings. One that heeds a setting gives other pixels after its change.
_CHANGES: dict[str, dict[str, Any]] = {
    "do_center_crop": {"crop_size": {"height": 7, "width": 7}},
    "do_normalize": {"image_mean": [7.0] * 3},
    "do_rescale": {"do_rescale": False},
    "pad_size": {"pad_size": {"height": 7, "width": 7}, "do_pad": True},
}
# A processor's signature does not show these: old spellings that it reads, and values that need a switch to matter.
_UNLISTED = {"max_size", "pad_and_return_pixel_mask", "default_to_square", "crop_size", "image_mean", "image_std"}
_WIDE, _TALL = (384, 256), (256, 384)


class Processed(NamedTuple):
    values: Array
    """Images, rows, columns and three channels."""
    mask: Array | None
    """Images, rows and columns, with 0 for padding."""


class ImageProcessor:
    """Processors differ in which settings they heed, so its attributes are measured on plain images."""

    has_sizing: bool
    """Whether the file, or the processor that it names, says what size images get."""
    size: tuple[int, int] | None
    """The height and width of its results, or None where they depend on the image."""
    is_bgr: bool
    mean: Array
    std: Array
    """What it takes from values of 0 to 1, and divides them by, in the order of its results' channels."""

    def __init__(self, settings: ProcessorSettings, usual: Mapping[str, list[float]]) -> None:
        """`usual` has the mean and std for a file that names no processor and leaves them out."""
        optional_module("PIL.Image", "pillow", "images", "reading images")
        with _quiet():
            transformers = optional_module("transformers", "transformers", "images", f"following {settings.file}")
            named = _class_name(settings)
        self.file, self.name, self.is_named = settings.file, named or _PLAIN, bool(named)
        self.has_sizing = self.is_named or bool({"size", "do_resize", "do_center_crop"} & set(settings.values))
        defaults = {"do_resize": "size" in settings.values, "image_mean": usual["mean"], "image_std": usual["std"]}
        self._values = _three_channels(settings.values if named else defaults | settings.values)
        try:
            with _quiet():
                self._class = _pillow_class(transformers, self.name)
                self._processor = self._class.from_dict(dict(self._values))
            self._measure()
            unheeded = [key for key, value in settings.values.items() if value is not False and not self._heeds(key)]
        except Exception as error:  # Each processor has its own types, and may need another package.
            reason = " ".join(str(error).split()).partition(". ")[0]
            raise settings.refusal(f"cannot be followed with {quoted(self.name)} ({reason})") from None
        if unheeded:
            whose = self.name if named else "a file without an image_processor_type"
            raise settings.refusal(f"sets {quoted(unheeded[0])}, which is not followed for {whose}")

    def stop_sizing(self) -> None:
        """From now on, images keep the size that they come in."""
        with _quiet():
            self._processor = self._class.from_dict(self._values | dict.fromkeys(_SIZING_STEPS, False))

    def __call__(self, images: Sequence[Any]) -> Processed:
        with _quiet():
            size = getattr(self._processor, "do_resize", False) and getattr(self._processor, "size", None)
            edge = (size and size.get("shortest_edge")) or 0
            if any(max(image.size) * edge**2 > min(image.size) * MAX_SIDE**2 for image in images):
                raise ValueError(f"it is too long and thin for a shorter side of {edge}")
            result = self._processor([image.convert("RGB") for image in images])
        values = [np.asarray(each) for each in result.get("pixel_values", ())]
        if len(values) != len(images) or any(each.ndim != 3 or len(each) != 3 for each in values):
            raise ValueError("it gives tiles or patches, not one array of three channels for an image")
        if len({each.shape for each in values}) > 1:
            raise ValueError("the images of one batch come out in different sizes: pass --image-size")
        if max(values[0].shape) > MAX_SIDE:
            raise ValueError(f"it comes out with a side above the limit of {MAX_SIDE}: pass --image-size")
        mask = result.get("pixel_mask")
        return Processed(np.stack(values).transpose(0, 2, 3, 1), None if mask is None else np.stack(mask))

    def _heeds(self, key: str) -> bool:
        """transformers accepts any setting in silence."""
        listed = getattr(getattr(self._class, "valid_kwargs", None), "__annotations__", ())
        if key not in {*_UNLISTED, *listed, *inspect.signature(self._class.__init__).parameters}:
            return False
        if key not in _CHANGES:
            return True
        ramp = pillow("Image").linear_gradient("L").convert("RGB")
        with _quiet():
            try:
                changed = self._class.from_dict(self._values | _CHANGES[key])(ramp)["pixel_values"]
            except Exception:  # To object to the change, it has read it.
                return True
            return not np.array_equal(changed, self._processor(ramp)["pixel_values"])

    def _measure(self) -> None:
        probes = (("black", _WIDE), ("white", _WIDE), ("red", _WIDE), ("black", _TALL))
        *wide, tall = (self([pillow("Image").new("RGB", size, colour)]).values[0] for colour, size in probes)
        inside = np.unravel_index(np.argmax(wide[1][..., 0] > wide[0][..., 0]), wide[0].shape[:2])  # Not padding.
        black, white, red = (each[inside].astype(np.float64) for each in wide)
        if not (np.isfinite([black, white]).all() and (white > black).all()):
            raise ValueError("it does not make white brighter than black")
        self.size = (tall.shape[0], tall.shape[1]) if tall.shape == wide[0].shape else None
        self.std = 1 / (white - black)
        self.mean = 0 - black * self.std
        self.is_bgr = bool(np.argmax((red - black) * self.std) == 2)


def _class_name(settings: ProcessorSettings) -> str | None:
    name = settings.name
    if name is None and settings.model_type:
        by_type = importlib.import_module(
            "transformers.models.auto.image_processing_auto"
        ).IMAGE_PROCESSOR_MAPPING_NAMES
        names = by_type.get(settings.model_type, ())
        name = next(filter(None, names.values() if isinstance(names, dict) else names), None)
    return name and name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")


def _pillow_class(transformers: Any, name: str) -> Any:
    """In later releases the bare name is torchvision's, which gives other pixels."""
    found = name.endswith("ImageProcessor") and (
        getattr(transformers, f"{name}Pil", None) or getattr(transformers, name, None)
    )
    if not isinstance(found, type) or not hasattr(found, "from_dict"):
        raise ValueError(f"transformers {transformers.__version__} has no such image processor")
    if any(base.__name__ in _TORCHVISION_BASES for base in found.__mro__):
        raise ValueError("it runs only in torchvision")
    return found


def _three_channels(values: dict[str, Any]) -> dict[str, Any]:
    """A grey image is processed as three equal channels."""
    singles = [
        key for key in ("image_mean", "image_std") if isinstance(values.get(key), list) and len(values[key]) == 1
    ]
    return values | {key: values[key] * 3 for key in singles}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers logs advice from its import on, before its own verbosity can be set."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
