"""Writes a module's ONNX file.

This uses the TorchScript exporter of `torch.onnx`. Unlike the newer one, it names each node for the module that made
it, which is how users pick layers. It also takes a fraction of the time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from .masks import traceable_masks
from .quiet import failing_as
from .subject import Axes, Subject, Tensors, Trial, output_axes, plain_inference
from .tidying import tidy

_OPSET = 17
_ROOT = "exact8_root"


def trace(subject: Subject, trials: Sequence[Trial], axes: Axes, path: Path) -> None:
    """Traces the first trial. The others show which axes of the outputs are open."""
    import torch

    (inputs, outputs), module = trials[0], subject.fresh_module()

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(subject.call(module, dict(zip(inputs, tensors, strict=True))).values())

    wrapper = Positional()
    wrapper.add_module(_ROOT, module)
    open_axes = {name: dict(each) for name, each in {**axes, **output_axes(axes, trials)}.items() if each}
    with failing_as("torch.onnx cannot export it"), plain_inference(), traceable_masks(), _open_unflatten():
        torch.onnx.export(
            wrapper.eval(), tuple(tensor.clone() for tensor in inputs.values()), str(path), input_names=list(inputs),
            output_names=list(outputs), dynamic_axes=open_axes, opset_version=_OPSET, dynamo=False,
        )  # fmt: skip
    model = onnx.load(path, load_external_data=False)
    tidy(model.graph, _ROOT)
    _declare_inputs(model.graph, inputs, axes)
    if subject.has_plain_shapes:  # The exporter leaves open whatever it cannot infer.
        for port in model.graph.output:
            for axis, size in enumerate(port.type.tensor_type.shape.dim):
                if axis not in open_axes.get(port.name, ()):
                    size.dim_value = outputs[port.name].shape[axis]
    path.write_bytes(model.SerializeToString())


def _declare_inputs(graph: onnx.GraphProto, inputs: Tensors, axes: Axes) -> None:
    """The exporter drops those that nothing reads, which would shift the rest of a tuple of samples."""
    del graph.input[:]
    for name, tensor in inputs.items():
        shape = [axes.get(name, {}).get(axis, size) for axis, size in enumerate(tensor.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))


@contextmanager
def _open_unflatten() -> Iterator[None]:
    """The exporter's own form of `unflatten` fixes the example's sizes, and with them the length of self-attention."""
    import torch

    usual = torch.Tensor.unflatten

    def reshaped(tensor: torch.Tensor, dim: Any, sizes: Any) -> torch.Tensor:
        if not torch.jit.is_tracing():
            return usual(tensor, dim, sizes)
        axis = dim % tensor.ndim
        return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])

    torch.Tensor.unflatten = reshaped
    try:
        yield
    finally:
        torch.Tensor.unflatten = usual
