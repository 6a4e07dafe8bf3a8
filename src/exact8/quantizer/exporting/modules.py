"""Exports an `nn.Module`, given example inputs."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from exact8.graph.model import ModelError, quoted
from exact8.onnx.names import UniqueNames

from .axes import export_with_allowed_axes
from .feeds import is_tensor
from .quiet import failing_as, quietly
from .subject import Subject, Tensors

if TYPE_CHECKING:
    import torch


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def export_module(module: torch.nn.Module, example_inputs: Any, scratch: Path) -> Path:
    """Writes a float32 model.onnx in `scratch`. The module is left as it was.

    `example_inputs` is a tensor or an array, a tuple of arguments, or a mapping of keyword arguments. Arguments that
    are not tensors are fixed in the file.
    """
    import torch

    positional, keywords = _arguments(example_inputs)
    path = scratch / "model.onnx"
    try:
        with quietly(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            own = _float_copy(module)
            names = _positional_names(own, len(positional))
            arguments = dict(zip(names, positional, strict=True)) | keywords

            def call(fresh: torch.nn.Module, inputs: Tensors) -> Tensors:
                given = arguments | inputs
                result = fresh(*(given[name] for name in names), **{name: given[name] for name in keywords})
                taken = UniqueNames()
                for name in inputs:
                    taken.claim(name)
                return {taken.claim(name): tensor for name, tensor in _outputs(result)}

            subject, inputs = Subject(own, call, has_plain_shapes=False), _tensors(arguments)
            with failing_as("it fails on example_inputs"):
                example = subject.trial(inputs)
            if not example.outputs:
                raise ModelError("it returns no tensor")
            export_with_allowed_axes(subject, example, path)
    except ModelError as error:
        raise type(error)(f"the module {type(module).__name__}: {error}") from error.__cause__
    return path


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if is_tensor(example_inputs):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    raise TypeError(
        "a module needs example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments, not"
        f" {type(example_inputs).__name__}"
    )


def _tensors(arguments: Mapping[str, Any]) -> Tensors:
    import torch

    found = {}
    for name, value in arguments.items():
        if is_tensor(value):
            with failing_as(f"{quoted(name)} of example_inputs cannot be a tensor"):
                tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.detach().cpu()
            found[name] = tensor.float() if tensor.is_floating_point() else tensor
        elif _holds_tensor(value):
            raise TypeError(
                f"{quoted(name)} of example_inputs holds tensors inside a {type(value).__name__}: wrap the module in"
                " one that takes each as an argument"
            )
    if not found:
        raise ValueError("example_inputs has no tensor or array")
    return found


def _holds_tensor(value: Any) -> bool:
    members = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return is_tensor(value) or any(map(_holds_tensor, members))


def _float_copy(module: torch.nn.Module) -> torch.nn.Module:
    import torch

    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # What torch.compile wrapped.
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ModelError("it holds TorchScript: pass the original module, or a file from torch.onnx.export")
    # A tensor that has a history, as weight_norm leaves, refuses to be copied.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf}
    with failing_as("it cannot be copied"):
        own = copy.deepcopy(module, computed).cpu().float()
    own.eval()
    for part in own.modules():
        if hasattr(part, "set_attn_implementation"):  # A model of transformers.
            part.set_attn_implementation("eager")
    return own


def _positional_names(module: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(_numbered("input", index) for index in range(len(names), count))][:count]


def _outputs(result: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Nested names are joined with dots."""
    import torch

    if isinstance(result, torch.Tensor):
        yield prefix or "output", result
        return
    if isinstance(result, Mapping):
        members = {str(key): value for key, value in result.items()}
    elif dataclasses.is_dataclass(result):
        members = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple | list):
        numbers = [str(index) if prefix else _numbered("output", index) for index in range(len(result))]
        members = dict(zip(getattr(result, "_fields", numbers), result, strict=True))
    elif result is None or hasattr(result, "get_seq_length"):  # The latter is a cache of transformers.
        return
    else:
        raise ModelError(f"its output {quoted(prefix or 'output')} is of type {type(result).__name__}, not a tensor")
    for name, member in members.items():
        yield from _outputs(member, f"{prefix}.{name}" if prefix else name)


def _numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}" if index else stem
