"""Reads images as they look in a viewer, scaled and cropped about the centre to a model's size."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exact8.extras import optional_module
from exact8.frontend.feeds import listed
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import HALVES, Array, is_float

from .samples import Batches, Feed, Preparation, Samples, dtype_of, fixed_size

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_SIDE = 8192

_MODES = {1: "L", 3: "RGB"}
_USUAL_SIDE = 224
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_UNCHANGED = {"mean": (0.0,), "std": (1.0,)}
_SHOWN_STRAYS = 3


def image_samples(paths: Sequence[Path], ports: Sequence[NodeArg], preparation: Preparation) -> Samples:
    if len(ports) != 1 or len(ports[0].shape) != 4 or dtype_of(ports[0]) not in (np.float32, np.uint8, *HALVES):
        inputs = ", ".join(f"{quoted(port.name)} {port.type} {port.shape}" for port in ports)
        raise ValueError(f"images need a model with one float or uint8 input of four axes, but it has {inputs}")
    (port,) = ports
    channels, is_channels_last = _layout(port)
    height, width = _size(port, is_channels_last, preparation.image_size)
    files, strays = _files(paths)
    notes = [f"Images are cropped to {height} x {width}."]
    if takes_floats := is_float(dtype_of(port)):
        mean, std = _normalisation(preparation, channels)
        notes[0] += f" Values from 0 to 1 are normalised with mean {_spelled(mean)} and std {_spelled(std)}."
    elif preparation.mean or preparation.std:
        raise ValueError(f"input {quoted(port.name)} takes pixels as uint8, so a mean and std do not apply")
    if strays:
        notes.append(f"Skipped {len(strays)} file(s) of other kinds, such as {listed(strays[:_SHOWN_STRAYS])}.")

    def read(batches: Batches) -> Iterator[Feed]:
        for batch in batches:
            pixels = np.stack([_pixels(files[index], _MODES[channels], height, width) for index in batch])
            values = (pixels / 255 - mean) / std if takes_floats else pixels
            laid_out = values if is_channels_last else values.transpose(0, 3, 1, 2)
            yield {port.name: np.ascontiguousarray(laid_out, dtype_of(port))}

    return Samples(read, range(len(files)), fixed_size(port, 0) or 1, notes)


def _layout(port: NodeArg) -> tuple[int, bool]:
    """The number of channels, and whether they come last."""
    first, last = fixed_size(port, 1), fixed_size(port, 3)
    if first in _MODES:
        return first, False
    if last in _MODES:
        return last, True
    if first is None:
        return 3, False
    raise ValueError(f"input {quoted(port.name)} of shape {port.shape} has no axis of 1 or 3 channels")


def _size(port: NodeArg, is_channels_last: bool, asked: tuple[int, int] | None) -> tuple[int, int]:
    fixed = [fixed_size(port, axis) for axis in ((1, 2) if is_channels_last else (2, 3))]
    height, width = asked or (size or _USUAL_SIDE for size in fixed)
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"the sides of an image must be from 1 to {MAX_SIDE}, not {height} x {width}")
    if fixed[0] not in (None, height) or fixed[1] not in (None, width):
        raise ValueError(f"input {quoted(port.name)} of shape {port.shape} takes no image of {height} x {width}")
    return height, width


def _normalisation(preparation: Preparation, channels: int) -> tuple[Array, Array]:
    settings: dict[str, Any] = dict(_IMAGENET if channels == 3 else _UNCHANGED)
    if path := preparation.beside_model("preprocessor_config.json"):
        try:
            config = json.loads(path.read_bytes())
            stated = {name: np.float64(config.get(f"image_{name}", usual)) for name, usual in settings.items()}
            settings = stated if config.get("do_normalize", True) else dict(_UNCHANGED)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{quoted(str(path))} cannot be read: {error}") from None
    mean, std = np.ravel(preparation.mean or settings["mean"]), np.ravel(preparation.std or settings["std"])
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels) or not np.isfinite(values).all():
            raise ValueError(f"the {name} must be one finite number, or one for each of {channels} channel(s)")
    if (std <= 0).any():
        raise ValueError(f"the std must be positive, not {_spelled(std)}")
    return mean, std


def _spelled(values: Array) -> str:
    return ",".join(f"{value:g}" for value in values)


def _files(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The images, in the order of their paths within each folder, and the names of other files that are not hidden."""
    found = []
    for path in paths:
        inside = sorted(path.rglob("*")) if path.is_dir() else None
        found += [path] if inside is None else [file for file in inside if _is_visible(file, path)]
    images = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    strays = [file.name for file in found if file.suffix.lower() not in IMAGE_SUFFIXES]
    if not images:
        others = f", only files such as {listed(strays[:_SHOWN_STRAYS])}" if strays else ""
        raise ValueError(f"{listed(paths)} holds no images ({' '.join(sorted(IMAGE_SUFFIXES))}){others}")
    return images, strays


def _is_visible(file: Path, folder: Path) -> bool:
    return file.is_file() and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)


def _pixels(path: Path, mode: str, height: int, width: int) -> Array:
    """Rows, columns and channels of uint8. What is transparent becomes white."""
    images, operations = (
        optional_module(f"PIL.{name}", "pillow", "images", "reading images") for name in ("Image", "ImageOps")
    )
    try:
        with warnings.catch_warnings(action="ignore"), images.open(path) as opened:  # Odd metadata is harmless.
            image = operations.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                image = images.fromarray(_eight_bits(np.asarray(image)))
            if image.has_transparency_data:
                image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(operations.fit(image.convert(mode), (width, height))).reshape(height, width, -1)
    except images.UnidentifiedImageError:
        raise ValueError(f"{quoted(str(path))} is empty, damaged or not an image") from None
    except Exception as error:  # Each of Pillow's decoders has its own types.
        raise ValueError(f"the image {quoted(str(path))} cannot be read: {error}") from None


def _eight_bits(values: Array) -> Array:
    """Pillow would clip 16-bit grey instead of scaling it."""
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("its 32-bit pixels have no standard range: save it with 8 or 16 bits, or as .npy")
    return np.asarray(np.rint(values / 257), np.uint8)
