"""How fast each pair of a head's features turns with the position."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from exact8.generation.settings import Section
from exact8.graph.model import quoted
from exact8.numerics import Array

_USUAL_BASE = 10_000.0
_TRAINED_LENGTH = "original_max_position_embeddings"
_COMMON_KEYS = ("type", "rope_type", "rope_theta", "partial_rotary_factor")
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED_LENGTH),
    "yarn": (
        "factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", _TRAINED_LENGTH,
    ),
}  # fmt: skip


class Rotary(NamedTuple):
    frequencies: Array
    """float32 [head_size / 2], in radians for each position."""
    amplitude: float = 1.0
    """Of the cosines and sines."""


def read_rotary(config: Section, head_size: int, context_length: int) -> Rotary:
    """transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`."""
    key = "rope_scaling" if config.section("rope_scaling").stated_keys() else "rope_parameters"
    given = config.section(key)
    kind = given.text("rope_type") or given.text("type") or "default"
    if kind not in _KEYS:
        raise config.error(f"has a {key} of type {quoted(kind)}, which is none of {', '.join(_KEYS)}")
    followed = (*_COMMON_KEYS, *_KEYS[kind])
    for name in given.stated_keys():
        if name not in followed or (name == "partial_rotary_factor" and given.number(name) != 1):
            raise config.error(f"sets {quoted(f'{key}.{name}')}, which is not supported for the type {kind}")

    def required(name: str) -> float:
        if (value := given.number(name)) is None:
            raise config.error(f"is damaged: it has no {key}.{name}")
        return value

    if (base := given.number("rope_theta") or config.number("rope_theta") or _USUAL_BASE) <= 1:
        raise config.error("is damaged: rope_theta must be above 1")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rotary(frequencies.astype(np.float32))
    trained = config.size(_TRAINED_LENGTH) or given.size(_TRAINED_LENGTH) or context_length
    kept, amplitude = np.zeros_like(frequencies), 1.0
    if kind == "yarn":
        factor = given.number("factor") or context_length / trained
        kept, amplitude = _kept_by_yarn(given, head_size, base, trained), _yarn_amplitude(given, factor)
    else:
        factor = required("factor")
    if kind == "llama3":
        few, many = required("low_freq_factor"), required("high_freq_factor")
        turns = frequencies * trained / math.tau
        kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else (turns >= few).astype(np.float64)
    return Rotary((frequencies * (kept + (1 - kept) / factor)).astype(np.float32), amplitude)


def _kept_by_yarn(given: Section, head_size: int, base: float, trained_length: int) -> Array:
    """1 for the pairs that turn often within the trained length, and 0 for those that are slowed in full."""
    first, last = (
        head_size / 2 * math.log(trained_length / (turns * math.tau), base)
        for turns in (given.number("beta_fast") or 32, given.number("beta_slow") or 1)
    )
    if given.flag("truncate") is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.asarray(1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1))


def _yarn_amplitude(given: Section, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    own, overall = given.number("mscale"), given.number("mscale_all_dim")
    implied = (1 + growth * own) / (1 + growth * overall) if own and overall else 1 + growth
    return given.number("attention_factor") or implied
