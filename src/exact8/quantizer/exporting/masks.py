"""Attention masks for tracing a transformers model.

Those of transformers 4 cannot be traced. Those of 5 gather an encoder's mask into a square for each text, where a row
would do.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@contextmanager
def traceable_masks() -> Iterator[None]:
    """A model that is not being traced gets its usual masks, whichever thread it is on."""
    if (masking := sys.modules.get("transformers.masking_utils")) is None:
        yield
        return
    import torch

    makers = masking.ALL_MASK_ATTENTION_FUNCTIONS
    usual = makers["eager"]
    makers["eager"] = lambda *given, **named: (_additive_mask if torch.jit.is_tracing() else usual)(*given, **named)
    try:
        yield
    finally:
        del makers["eager"]  # This removes only the override.


def _additive_mask(
    *,
    batch_size: int,
    kv_length: int,
    mask_function: Any,
    attention_mask: torch.Tensor | None,
    dtype: torch.dtype,
    kv_offset: int = 0,
    **rest: Any,
) -> torch.Tensor | None:
    import torch
    from transformers import masking_utils

    allowed = None if attention_mask is None else attention_mask[:, None, None, :].bool()
    if mask_function is not getattr(masking_utils, "bidirectional_mask_function", None):
        queries = torch.arange(rest["q_length"]) + rest["q_offset"] if "q_length" in rest else rest["cache_position"]
        keys, texts = torch.arange(kv_length) + kv_offset, torch.arange(batch_size)
        pattern = mask_function(texts[:, None, None, None], 0, queries[None, None, :, None], keys[None, None, None, :])
        allowed = pattern.expand(batch_size, 1, -1, -1) if allowed is None else pattern & allowed
    if allowed is None:
        return None
    return torch.where(allowed, torch.zeros((), dtype=dtype), torch.finfo(dtype).min)
