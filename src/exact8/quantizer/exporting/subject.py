"""A PyTorch module as a function of named tensors, with the inputs to trace and to check it on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = "dict[str, torch.Tensor]"
Axes: TypeAlias = Mapping[str, Mapping[int, str]]
"""The names of each tensor's open axes."""

BATCH, LENGTH = "batch_size", "sequence_length"


class Trial(NamedTuple):
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Subject:
    module: torch.nn.Module
    """In float32 and in evaluation mode."""
    call: Callable[[torch.nn.Module, Tensors], Tensors]
    has_plain_shapes: bool = True
    """Whether the sizes of its outputs are known to follow from those of its inputs, and not from their values."""

    def fresh_module(self) -> torch.nn.Module:
        """A copy that shares the weights. A module may remember a run, as Swin does the size of its windows."""
        return copy.deepcopy(self.module, {id(weight): weight for weight in self.module.parameters()})

    def trial(self, inputs: Tensors) -> Trial:
        with plain_inference():
            copies = {name: tensor.clone() for name, tensor in inputs.items()}
            return Trial(inputs, self.call(self.fresh_module(), copies))

    def trial_if_allowed(self, inputs: Tensors) -> Trial | None:
        try:
            return self.trial(inputs)
        except Exception:  # A module may refuse a size in any way.
            return None


@contextmanager
def plain_inference() -> Iterator[None]:
    """Without the fused kernels of `nn.MultiheadAttention` and `nn.TransformerEncoder`, which have no ONNX form."""
    import torch

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def output_axes(axes: Axes, trials: Sequence[Trial]) -> Axes:
    """Those whose size differs between trials. One that always equals an input's open axis takes its name."""
    names: dict[tuple[int, ...], str] = {}
    for name, open_axes in axes.items():
        for axis, label in open_axes.items():
            names.setdefault(tuple(trial.inputs[name].shape[axis] for trial in trials), label)
    found = {}
    for name, first in trials[0].outputs.items():
        shapes = [trial.outputs[name].shape for trial in trials if trial.outputs[name].ndim == first.ndim]
        sizes = enumerate(zip(*shapes, strict=True))
        found[name] = {axis: names.get(seen, f"{name}_axis_{axis}") for axis, seen in sizes if len(set(seen)) > 1}
    return found
