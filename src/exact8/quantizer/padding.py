"""Tells padding from real tokens by a feed's attention mask. What a model makes of padding means nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from exact8.numerics import Array

_MASK_NAMES = ("attention_mask", "input_mask")
"""In these, 1 marks a real token. In other masks it often marks padding."""
_LEAST_LENGTH = 8
"""A shorter second axis of a matrix may as well hold classes."""


def is_real(values: Array, feed: Mapping[str, Array]) -> Array:
    """For each row along the last axis, or one answer for all."""
    for mask in _masks(feed):
        if values.shape[:-1] in (mask.shape, (mask.size,)):
            return mask.ravel()
        if values.shape[:-1] == mask.T.shape:
            return mask.T.ravel()
    return np.ones(1, bool)


def without_padding(output: Array, feed: Mapping[str, Array]) -> Array:
    """With as many axes as before."""
    for mask in _masks(feed):
        if output.shape[:2] == mask.shape and output.ndim > 2:
            return np.asarray(output[mask][None])
        if output.shape == mask.shape and mask.shape[1] >= _LEAST_LENGTH:
            return np.where(mask, output, np.zeros((), output.dtype))
    return output


def _masks(feed: Mapping[str, Array]) -> Iterator[Array]:
    for name, mask in feed.items():
        is_named = name.lower().endswith(_MASK_NAMES)
        if is_named and mask.ndim == 2 and np.isin(mask, (0, 1)).all() and mask.any() and not mask.all():
            yield np.asarray(mask != 0)
