"""A model with the calls of LiteRT's `Interpreter`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from exact8.frontend.feeds import listed
from exact8.frontend.source import open_source
from exact8.graph.model import ModelError
from exact8.numerics import Array
from exact8.pickling import public
from exact8.runtime import resolve_threads

from .model import Signature
from .reader import read_file
from .tensors import Tensors


class SignatureRunner:
    """Called with its inputs by name, it returns its outputs by name. Inputs of a new shape are resized to."""

    def __init__(self, signature: Signature, tensors: Tensors) -> None:
        self._signature, self._tensors = signature, tensors

    def __call__(self, **inputs: Any) -> dict[str, Array]:
        declared, tensors = self._signature.inputs, self._tensors
        if inputs.keys() != declared.keys():
            raise ValueError(f"the signature's inputs are {listed(declared)}, not {listed(inputs)}")
        for name, value in inputs.items():
            tensors.resize(declared[name], np.shape(value))
        tensors.allocate()
        for name, value in inputs.items():
            tensors.write(declared[name], value)
        tensors.invoke()
        return {name: tensors.array(each.index).copy() for name, each in self._signature.outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._tensors.details(each) for name, each in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._tensors.details(each) for name, each in self._signature.outputs.items()}


class Interpreter:
    """Runs a .tflite model, and gives the bits of LiteRT's reference kernels.

    With `arithmetic="micro"` it gives TFLite Micro's instead. LiteRT's options that choose kernels or manage memory are
    accepted, and change nothing. One thread at a time may use an interpreter.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | bytearray | memoryview | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = None,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        *,
        arithmetic: Literal["litert", "micro"] = "litert",
    ) -> None:
        if (model := model_content if model_path is None else model_path) is None or (model_path and model_content):
            raise ValueError("give either model_path or model_content")
        if not isinstance(model, str | os.PathLike if model_content is None else bytes | bytearray | memoryview):
            raise TypeError("model_path must be a path, and model_content must be bytes")
        if experimental_delegates:
            raise ValueError("experimental_delegates are not supported: exact8 runs every operator itself")
        if arithmetic not in ("litert", "micro"):
            raise ValueError(f'arithmetic must be "litert" or "micro", not {arithmetic!r}')
        threads, source = resolve_threads(None if num_threads == -1 else num_threads), open_source(model)
        if not source.is_tflite:
            raise ModelError(f"{source.label} is not a .tflite model")
        self._model = read_file(source)
        called = dict.fromkeys([0, *(each.subgraph for each in self._model.signatures.values())])
        try:
            self._tensors = {
                index: Tensors(
                    self._model.subgraphs[index], threads, arithmetic == "micro", experimental_preserve_all_tensors
                )
                for index in called
            }
        except ValueError as error:
            raise ModelError(f"{source.label}: {error}") from None
        self._main = self._tensors[0]

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Interpreter cannot be pickled: pickle an InferenceSession, or the model's bytes")

    def allocate_tensors(self) -> None:
        """Needed before the first `invoke`, and after a resize. It prepares the kernels, and resets the variables."""
        self._main.allocate()

    # A tiny model takes little longer than the three calls that run it, so each has a short way for the usual case.
    def invoke(self) -> None:
        (self._main.repeat or self._main.invoke)()

    def reset_all_variables(self) -> None:
        for tensors in self._tensors.values():
            tensors.reset_variables()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int] | Array, strict: bool = False) -> None:
        """If `strict`, only sizes that the file leaves open may change."""
        self._main.resize(self._main.declaration(input_index), tensor_size, is_strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies the value, which has the type and shape of an input or a variable."""
        try:
            own, dtype, shape = self._main.inputs[tensor_index]
            if value.dtype is dtype and value.shape == shape:
                own[...] = value
                return
        except (KeyError, TypeError, AttributeError):
            pass
        self._main.write(self._main.declaration(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy. A tensor between operators needs `experimental_preserve_all_tensors`."""
        try:
            array = self._tensors[subgraph_index].arrays[tensor_index]
        except (KeyError, TypeError):
            array = self._called(subgraph_index).array(tensor_index)
        return array.copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own array. Call it anew after each `allocate_tensors` or `invoke`."""
        self._main.declaration(tensor_index)
        return lambda: self._main.array(tensor_index).view()  # Whose shape and type the caller may change.

    def get_input_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.subgraph.inputs))

    def get_output_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.subgraph.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        tensors = self._called(subgraph_index)
        return list(map(tensors.details, tensors.subgraph.tensors))

    def num_subgraphs(self) -> int:
        return len(self._model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._model.signatures.items()
        return {key: {"inputs": sorted(each.inputs), "outputs": sorted(each.outputs)} for key, each in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if there is one signature."""
        signatures = self._model.signatures
        key = next(iter(signatures)) if signature_key is None and len(signatures) == 1 else signature_key
        if key is None or key not in signatures:
            raise ValueError(f"signature_key must be one of {listed(signatures)}, not {signature_key!r}")
        return SignatureRunner(signatures[key], self._tensors[signatures[key].subgraph])

    def _called(self, subgraph: int) -> Tensors:
        if subgraph not in self._tensors:
            raise ValueError(f"subgraph_index must be one of {sorted(self._tensors)}, not {subgraph!r}")
        return self._tensors[subgraph]


public(Interpreter, "exact8.tflite")
