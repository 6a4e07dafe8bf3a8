"""Writes a module's ONNX file.

This uses the TorchScript exporter of `torch.onnx`. Unlike the newer one, it names each node for the module that made
it, which is how users pick layers. It also takes a fraction of the time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx

from .masks import traceable_masks
from .quiet import failing_as
from .subject import Axes, Subject, Trial, output_axes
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
    with failing_as("torch.onnx cannot export it"), torch.no_grad(), traceable_masks(), _unfused_attention():
        torch.onnx.export(
            wrapper.eval(), tuple(tensor.clone() for tensor in inputs.values()), str(path), input_names=list(inputs),
            output_names=list(outputs), dynamic_axes=open_axes, opset_version=_OPSET, dynamo=False,
        )  # fmt: skip
    model = onnx.load(path, load_external_data=False)
    tidy(model.graph, _ROOT)
    if subject.has_plain_shapes:  # The exporter leaves open whatever it cannot infer.
        for port in model.graph.output:
            for axis, size in enumerate(port.type.tensor_type.shape.dim):
                if axis not in open_axes.get(port.name, ()):
                    size.dim_value = outputs[port.name].shape[axis]
    path.write_bytes(model.SerializeToString())


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The fused kernels of `nn.MultiheadAttention` and `nn.TransformerEncoder` have no ONNX form."""
    import torch

    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
