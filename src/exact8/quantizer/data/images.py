"""Turns images into feeds: with the model's own image processor, or else cropped and normalised in the usual way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from exact8.frontend.feeds import listed
from exact8.graph.model import quoted
from exact8.graph.ports import NodeArg
from exact8.numerics import HALVES, Array, is_float

from .image_files import MAX_SIDE, image_files, read_image
from .processor import ImageProcessor, Processed
from .processor_settings import read_processor_settings
from .samples import Batches, Feed, Preparation, Samples, dtype_of, fixed_size

_MODES = {1: "L", 3: "RGB"}
_USUAL_SIDE = 224
# By the number of channels: none for grey, and ImageNet's for colour.
_USUAL = {1: {"mean": [0.0], "std": [1.0]}, 3: {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}


def image_samples(paths: Sequence[Path], ports: Sequence[NodeArg], preparation: Preparation) -> Samples:
    port, masks = _image_ports(ports)
    channels, is_channels_last = _layout(port)
    takes_floats, is_overridden = is_float(dtype_of(port)), bool(preparation.mean or preparation.std)
    if is_overridden and not takes_floats:
        raise ValueError(f"input {quoted(port.name)} takes pixels as uint8, so a mean and std do not apply")
    files, file_notes = image_files(paths)
    processor, processor_notes = _processor(preparation, channels)
    crop = _crop(port, is_channels_last, preparation.image_size, processor)
    if processor and crop:
        processor.stop_sizing()
    note = _sizing_note(processor, crop)
    if takes_floats:
        mean, std = _normalisation(preparation, channels, processor)
        note += f" Values from 0 to 1 are normalised with mean {_spelled(mean)} and std {_spelled(std)}."
    if processor and processor.is_bgr and channels == 3:
        note += " Channels are in BGR order."

    def prepared(batch: Sequence[Path]) -> Processed:
        images = [read_image(file, _MODES[channels], crop) for file in batch]
        if processor is None:
            pixels, mask = np.stack([np.atleast_3d(np.asarray(image)) for image in images]), None
        else:
            try:
                values, mask = processor(images)
                if crop and values.shape[1:3] != crop:
                    raise ValueError(f"it cannot give images of {crop[0]} x {crop[1]}")
            except Exception as error:  # Each processor has its own types.
                names = listed(dict.fromkeys(batch))
                raise ValueError(f"{processor.name} cannot prepare {names}: {error}") from None
            if takes_floats and not is_overridden:
                return Processed(values[..., :channels], mask)
            pixels = np.rint((values * processor.std + processor.mean) * 255).clip(0, 255)[..., :channels]
        return Processed((pixels / 255 - mean) / std if takes_floats else pixels, mask)

    def read(batches: Batches) -> Iterator[Feed]:
        for batch in batches:
            values, mask = prepared([files[index] for index in batch])
            laid_out = values if is_channels_last else values.transpose(0, 3, 1, 2)
            feed = {each.name: _fitted(np.ones(values.shape[:3]) if mask is None else mask, each) for each in masks}
            yield {port.name: np.ascontiguousarray(laid_out, dtype_of(port))} | feed

    return Samples(read, range(len(files)), fixed_size(port, 0) or 1, [note, *processor_notes, *file_notes])


def _image_ports(ports: Sequence[NodeArg]) -> tuple[NodeArg, list[NodeArg]]:
    """The input for the pixels, and the one that marks which are not padding, if there is one."""
    masks = [port for port in ports if port.name == "pixel_mask" and len(port.shape) == 3]
    others = [port for port in ports if port not in masks]
    if len(others) != 1 or len(others[0].shape) != 4 or dtype_of(others[0]) not in (np.float32, np.uint8, *HALVES):
        inputs = ", ".join(f"{quoted(port.name)} {port.type} {port.shape}" for port in ports)
        raise ValueError(
            "images need a model with one float or uint8 input of four axes, and at most a pixel_mask,"
            f" but it has {inputs}"
        )
    return others[0], masks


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


def _processor(preparation: Preparation, channels: int) -> tuple[ImageProcessor | None, list[str]]:
    """With notes. A file that cannot be followed is no error where options stand in for all that it usually says."""
    folder = preparation.model_folder()
    try:
        settings = folder and read_processor_settings(folder)
        return ImageProcessor(settings, _USUAL[channels]) if settings else None, []
    except ValueError as error:
        if not (preparation.image_size and preparation.mean and preparation.std):
            raise
        return None, [f"Only the options are followed, because of this: {error}."]


def _crop(
    port: NodeArg, is_channels_last: bool, asked: tuple[int, int] | None, processor: ImageProcessor | None
) -> tuple[int, int] | None:
    """The height and width to scale and crop to, or None where the processor's own sizes suit."""
    fixed = [fixed_size(port, axis) for axis in ((1, 2) if is_channels_last else (2, 3))]
    own = processor.size if processor else None
    if processor and processor.has_sizing and not asked and fixed == [None, None]:
        return None
    usual = own or (_USUAL_SIDE, _USUAL_SIDE)
    height, width = asked or (fixed[0] or usual[0], fixed[1] or usual[1])
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"the sides of an image must be from 1 to {MAX_SIDE}, not {height} x {width}")
    if fixed[0] not in (None, height) or fixed[1] not in (None, width):
        raise ValueError(f"input {quoted(port.name)} of shape {port.shape} takes no image of {height} x {width}")
    return None if (height, width) == own else (height, width)


def _sizing_note(processor: ImageProcessor | None, crop: tuple[int, int] | None) -> str:
    cropped = f"Images are cropped to {crop[0]} x {crop[1]}" if crop else ""
    if processor is None:
        return f"{cropped}."
    source = f"{processor.file} ({processor.name if processor.is_named else 'which names no processor'})"
    own = f"{processor.size[0]} x {processor.size[1]}" if processor.size else "sizes that depend on the image"
    if not crop:
        return f"Images follow {source}, which gives {own}."
    return f"{cropped}{f', in place of {own}' if processor.has_sizing else ''}, and otherwise follow {source}."


def _normalisation(preparation: Preparation, channels: int, processor: ImageProcessor | None) -> tuple[Array, Array]:
    """In the order of the feed's channels."""
    order = slice(None, None, -1 if processor and processor.is_bgr else 1)
    results = []
    for name, asked in (("mean", preparation.mean), ("std", preparation.std)):
        values = np.ravel(asked or _USUAL[channels][name])[order]
        if processor and not asked:
            values = getattr(processor, name)
            if channels == 1 and np.ptp(values):
                raise ValueError(
                    f"the model takes grey images, but {processor.file} has a {name} for colour: pass --{name}"
                )
            values = values[:channels]
        if len(values) not in (1, channels) or not np.isfinite(values).all():
            raise ValueError(f"the {name} must be one finite number, or one for each of {channels} channel(s)")
        results.append(values)
    mean, std = results
    if (std <= 0).any():
        raise ValueError(f"the std must be positive, not {_spelled(std)}")
    return mean, std


def _fitted(mask: Array, port: NodeArg) -> Array:
    """An exporter may fix a mask's size, since the model scales it to its features anyway."""
    for axis in (1, 2):
        if size := fixed_size(port, axis):
            if size > MAX_SIDE:
                raise ValueError(f"input {quoted(port.name)} has a side above the limit of {MAX_SIDE}")
            mask = mask.take(np.arange(size) * mask.shape[axis] // size, axis)
    return np.ascontiguousarray(mask, dtype_of(port))


def _spelled(values: Array) -> str:
    return ",".join(f"{value:.5g}" for value in values)
