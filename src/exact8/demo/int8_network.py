"""The network as an ONNX file in QDQ form. Its tensors have the names of the nodes that compute them."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import load_model_from_string, shape_inference, utils

from exact8.session import InferenceSession

from .model import DATA


def model_bytes() -> bytes:
    """From uint8 `image` [count, 8, 8, 1] to float32 `logits` [count, 10]."""
    return (DATA / "network.onnx").read_bytes()


def part(inputs: Iterable[str], outputs: Iterable[str]) -> InferenceSession:
    """The stretch of the network between these tensors, on one thread."""
    extractor = utils.Extractor(shape_inference.infer_shapes(load_model_from_string(model_bytes())))
    return InferenceSession(extractor.extract_model(list(dict.fromkeys(inputs)), list(outputs)), threads=1)
