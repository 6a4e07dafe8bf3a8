"""Exports a model that reads a text in one pass."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .checking import export_open
from .heads import head_outputs
from .quiet import failing_as
from .subject import BATCH, LENGTH, Subject, Tensors

if TYPE_CHECKING:
    import torch

_LONG = 150
"""Past the usual blocks and local windows of attention."""
_ALWAYS_TYPED = ("funnel", "xlnet")
"""Models that read token types, though their configs do not count them."""


def export_text_model(model: Any, path: Path) -> None:
    import torch

    config, parameters = model.config, inspect.signature(model.forward).parameters
    has_types = getattr(config, "type_vocab_size", 0) > 1 or config.model_type in _ALWAYS_TYPED
    has_choices = type(model).__name__.endswith("ForMultipleChoice")
    config.use_cache = False

    def inputs(batch: int, choices: int, length: int) -> Tensors:
        """Each text is shorter than the one before."""
        lengths = (length - torch.arange(batch * choices)[:, None]).clamp(min=2)
        mask, tokens = (torch.arange(length) < lengths).long(), plain_tokens(config, batch * choices, length)
        if isinstance(end := getattr(config, "eos_token_id", None), int) and 0 <= end < config.vocab_size:
            tokens.scatter_(1, lengths - 1, end)
        if isinstance(pad := getattr(config, "pad_token_id", None), int) and 0 <= pad < config.vocab_size:
            tokens[mask == 0] = pad
        made = {"input_ids": tokens, "attention_mask": mask}
        if has_types:
            made["token_type_ids"] = mask * (torch.arange(length) > length // 2)
        shape = (batch, choices, length) if has_choices else (batch, length)
        return {name: tensor.reshape(shape) for name, tensor in made.items() if name in parameters}

    subject = Subject(model, lambda fresh, given: head_outputs(fresh(**given, return_dict=True), wants_pooled=False))
    longest = longest_trial(config)
    sizes = [(2, 4, min(7, longest - 1)), (3, 2, min(5, longest - 2)), (1, 3, longest)]
    with failing_as("it fails in PyTorch"):
        trials = [subject.trial(inputs(batch, many if has_choices else 1, length)) for batch, many, length in sizes]
    labels = (BATCH, "num_choices", LENGTH) if has_choices else (BATCH, LENGTH)
    export_open(subject, trials, {name: dict(enumerate(labels)) for name in trials[0].inputs}, path)


def plain_tokens(config: Any, batch: int, length: int) -> torch.Tensor:
    """Seeded ones, of which none pads or ends a text."""
    import torch

    special = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    plain = torch.tensor([token for token in range(min(config.vocab_size, 4096)) if token not in special])
    return plain[torch.randint(len(plain), (batch, length), generator=torch.Generator().manual_seed(length))]


def longest_trial(config: Any) -> int:
    positions: int = getattr(config, "max_position_embeddings", None) or 0
    return min(positions - 2, _LONG) if positions > 0 else _LONG  # RoBERTa's positions start at 2.
