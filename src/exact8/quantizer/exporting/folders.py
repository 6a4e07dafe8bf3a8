"""Exports the model of a transformers folder, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from exact8.extras import optional_module
from exact8.generation.folder import ModelFolder
from exact8.graph.model import ModelError
from exact8.progress import Progress, ignore_progress

from ..companions import is_embedder
from .decoders import export_decoder
from .images import export_image_model
from .pretrained import load_model, model_class, read_config
from .quiet import quietly
from .text import export_text_model
from .vocabulary import write_tokenizer
from .weights import weight_files

_ONNX_MODELS = ("model.onnx", "onnx/model.onnx")
_NO_ONNX = "and no model.onnx or onnx/model.onnx: if it has other .onnx files, name one"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_ONE_PASS_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")
"""With these, an encoder-decoder makes its decoder's input itself."""
_OPTIMUM_ADVICE = "export it with `optimum-cli export onnx`, and quantize each .onnx file"

_Exporter: TypeAlias = Callable[[Any, Path], None]


def export_folder(folder: ModelFolder, scratch: Path, progress: Progress = ignore_progress) -> Path:
    """Writes a float32 model.onnx in `scratch`, with a tokenizer.json if the folder has only an older tokenizer.

    If the folder has its own ONNX model and nothing that can be exported here, that model's path is returned.
    """
    progress("Fetching the model", 0, None)
    try:
        config, kind, exporter = _plan(folder)  # Before the weights, which may be a long download.
        if not (files := weight_files(folder)):
            raise ModelError(f"{folder.label} has no model.safetensors or pytorch_model.bin, {_NO_ONNX}")
    except ValueError:
        if any(map(folder.find, _ONNX_MODELS)):
            return folder.model(None)
        raise
    progress("Exporting the model", 0, None)
    path = scratch / "model.onnx"
    with quietly():
        with _naming(folder):
            exporter(load_model(kind, config, files), path)
        write_tokenizer(folder, config, scratch)
    return path


def _plan(folder: ModelFolder) -> tuple[Any, Any, _Exporter]:
    """The model's config and class, and what exports it."""
    if (settings := folder.settings("config.json")) is None:
        raise ModelError(f"{folder.label} has no config.json of transformers, {_NO_ONNX}")
    is_headless, processor = is_embedder(folder), folder.settings("preprocessor_config.json") or {}
    with quietly():
        for package in ("torch", "transformers", "safetensors"):
            optional_module(package, "torch transformers", "torch", "exporting a PyTorch model")
        with _naming(folder):
            config = read_config(settings)
            kind = model_class(config, is_headless=is_headless)
            _refuse_branches(config)
            return config, kind, _exporter(kind, processor)


@contextmanager
def _naming(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{folder.label}: {error}") from error.__cause__


def _refuse_branches(config: Any) -> None:
    """Those that a trace would fix, and that a check on short texts could miss."""
    if any(isinstance(count := getattr(config, key, None), int) and count > 1 for key in _EXPERT_COUNTS):
        raise ModelError("it is a mixture of experts, whose routing cannot be exported")
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if isinstance(rotary, dict) and rotary.get("rope_type", rotary.get("type")) == "longrope":
        raise ModelError("it changes its rotary angles for long texts: build it with onnxruntime-genai's builder")


def _exporter(kind: Any, processor: dict[str, Any]) -> _Exporter:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name, parameters = kind.__name__, inspect.signature(kind.forward).parameters
    reads_text, reads_images = "input_ids" in parameters, "pixel_values" in parameters
    if "input_values" in parameters or "input_features" in parameters:
        raise ModelError(f"{name} reads audio, which is not covered: {_OPTIMUM_ADVICE}")
    if "decoder_input_ids" in parameters and not name.endswith(_ONE_PASS_HEADS):
        raise ModelError(f"{name} is an encoder-decoder, which is not covered: {_OPTIMUM_ADVICE}")
    if reads_text == reads_images:
        raise ModelError(f"{name} does not read only text or only images, which is not covered: {_OPTIMUM_ADVICE}")
    if reads_images:
        return lambda model, path: export_image_model(model, processor, path)
    is_causal = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or name.endswith("ForCausalLM")
    return export_decoder if is_causal else export_text_model
