"""Finds image files, and reads each as it looks in a viewer."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exact8.extras import optional_module
from exact8.frontend.feeds import listed
from exact8.graph.model import quoted
from exact8.numerics import Array

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_SIDE = 8192

_SHOWN_STRAYS = 3
_BITS, _PHOTOMETRIC, _MAX_VALUE, _SAMPLE_FORMAT = 258, 262, 281, 339  # TIFF's tags.
_WHITE_IS_ZERO, _UNSIGNED = 0, 1
_ADVICE = "save it with 8 bits, or as .npy"
_TOO_DARK = f"its 16-bit pixels are all below 256, so it is either black or holds 8-bit values: {_ADVICE}"


def image_files(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The images, in the order of their paths within each folder, and a note on other files that are not hidden."""
    found = []
    for path in paths:
        inside = sorted(path.rglob("*")) if path.is_dir() else None
        found += [path] if inside is None else [file for file in inside if _is_visible(file, path)]
    images = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    strays = [file.name for file in found if file.suffix.lower() not in IMAGE_SUFFIXES]
    examples = listed(strays[:_SHOWN_STRAYS])
    if not images:
        others = f", only files such as {examples}" if strays else ""
        raise ValueError(f"{listed(paths)} holds no images ({' '.join(sorted(IMAGE_SUFFIXES))}){others}")
    return images, [f"Skipped {len(strays)} file(s) of other kinds, such as {examples}."] if strays else []


def pillow(module: str) -> Any:
    return optional_module(f"PIL.{module}", "pillow", "images", "reading images")


def read_image(path: Path, mode: str, size: tuple[int, int] | None) -> Any:
    """One of Pillow's, scaled and cropped about its centre to a height and width. What is transparent becomes white."""
    images, operations = pillow("Image"), pillow("ImageOps")
    try:
        with warnings.catch_warnings(action="ignore"), images.open(path) as opened:  # Odd metadata is harmless.
            is_cut_to_high_bytes = opened.format in ("PNG", "TIFF") and ";16" in str(opened.tile)
            image = operations.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                image = images.fromarray(_eight_bits(np.asarray(image), opened))
            elif is_cut_to_high_bytes and not image.convert("RGB").getbbox():
                raise ValueError(_TOO_DARK)
            if image.has_transparency_data:
                image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return operations.fit(image.convert(mode), size[::-1]) if size else image.convert(mode)
    except images.UnidentifiedImageError:
        raise ValueError(f"{quoted(str(path))} is empty, damaged or not an image that Pillow reads") from None
    except Exception as error:  # Each of Pillow's decoders has its own types.
        raise ValueError(f"the image {quoted(str(path))} cannot be read: {error}") from None


def _is_visible(file: Path, folder: Path) -> bool:
    return file.is_file() and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)


def _eight_bits(values: Array, opened: Any) -> Array:
    """Pillow would clip deeper grey instead of scaling it."""
    tags = getattr(opened, "tag_v2", {})
    levels = np.asarray(np.rint(values * (255 / _white(values, opened.format, tags))), np.uint8)
    return 255 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels


def _white(values: Array, file_format: str, tags: Any) -> int:
    """The top of the pixels' range: what the file states, or else the only usual one that fits them."""
    low, high = values.min(), values.max()
    stated, bits = tags.get(_MAX_VALUE, (0,))[0], tags.get(_BITS, (16,))[0]
    is_float = values.dtype.kind == "f"
    if file_format == "PPM" and not is_float:
        return 0xFFFF  # Pillow has scaled the file's own maximum to this.
    if low >= 0 and stated and high <= stated:
        return int(stated)
    if not is_float and bits <= 16 and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED:
        if bits == 16 and 0 < high <= 255:
            raise ValueError(_TOO_DARK)
        return int(2**bits - 1)
    if is_float and low >= 0 and high <= 1:
        return 1
    if low >= 0 and high <= 255 and np.array_equal(values, np.rint(values)):
        return 255
    raise ValueError(f"its pixels run from {low:g} to {high:g}, and it does not say which value is white: {_ADVICE}")
