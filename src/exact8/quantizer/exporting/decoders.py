"""Exports a causal language model with past keys and values, as optimum's text-generation-with-past has them."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from exact8.graph.model import ModelError

from .checking import export_open
from .quiet import failing_as
from .subject import BATCH, LENGTH, Subject, Tensors, Trial
from .text import longest_trial, plain_tokens

_PAST, _PRESENT, _PAST_LENGTH = "past_key_values", "present", "past_sequence_length"
_CACHE_KEYWORDS = ("cache", "past_key_values")
"""In later and in earlier releases of transformers."""
_OTHER_STATE = "it keeps other state than attention's keys and values, which is not supported"


def export_decoder(model: Any, path: Path) -> None:
    import torch

    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), None)
    if keyword is None or getattr(model, "_is_stateful", False):
        raise ModelError(_OTHER_STATE)
    subject = Subject(model, lambda fresh, given: _step(fresh, keyword, given))

    def trial(batch: int, past: int, length: int) -> Trial:
        """The second text has a gap of padding."""
        tokens, mask = plain_tokens(model.config, batch, past + length), torch.ones(batch, past + length).long()
        mask[1:2, 1:2] = 0

        def inputs(start: int, end: int) -> Tensors:
            made = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
            if "position_ids" in parameters:
                made["position_ids"] = (mask.cumsum(1) - 1)[:, start:end]
            return made

        whole = subject.trial(inputs(0, past + length)).outputs
        logits = whole.pop("logits")[:, past:]
        pasts = {name.replace(_PRESENT, _PAST): value[:, :, :past] for name, value in whole.items()}
        resumed = subject.trial(inputs(past, past + length) | pasts)
        if not pasts or (resumed.outputs["logits"] - logits).abs().max() > 0.01 * logits.abs().max():
            raise ModelError(_OTHER_STATE)
        return resumed

    longest = longest_trial(model.config)
    with failing_as("it fails in PyTorch with a cache of keys and values"):
        trials = [trial(2, 3, 4), trial(3, 0, longest // 4 + 2), trial(1, longest - 1, 1)]
    axes = {
        name: {0: BATCH, 2: _PAST_LENGTH} if name.startswith(_PAST) else {0: BATCH, 1: LENGTH}
        for name in trials[0].inputs
    }
    axes["attention_mask"][1] = f"{_PAST_LENGTH} + {LENGTH}"
    export_open(subject, trials, axes, path)


def _step(model: Any, keyword: str, given: Tensors) -> Tensors:
    from transformers import DynamicCache

    cache, pasts = DynamicCache(), [tensor for name, tensor in given.items() if name.startswith(_PAST)]
    for index, (keys, values) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
        cache.update(keys, values, index)
        cache.layers[index].keys, cache.layers[index].values = keys, values  # Not their join with an empty tensor.
    rest = {name: tensor for name, tensor in given.items() if not name.startswith(_PAST)}
    outputs = {"logits": model(**rest, **{keyword: cache}, use_cache=True, return_dict=True).logits}
    for index, layer in enumerate(cache.layers):
        if layer.keys is None or layer.keys.ndim != 4:
            raise ModelError(_OTHER_STATE)
        outputs |= {f"{_PRESENT}.{index}.key": layer.keys, f"{_PRESENT}.{index}.value": layer.values}
    return outputs
