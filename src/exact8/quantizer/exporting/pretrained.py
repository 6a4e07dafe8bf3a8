"""Builds a folder's model from the classes of transformers, without any of the folder's own code.

transformers never sees the folder. It gets a cleaned config and the tensors, so no file or setting can make it import,
unpickle or fetch anything.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from exact8.graph.model import ModelError, quoted

from .quiet import failing_as
from .weights import read_weights

MODULE_ADVICE = "load it yourself, and pass the module to exact8.quantize_model"
_LOADING_KEYS = ("auto_map", "custom_pipelines", "trust_remote_code", "transformers_weights")
_LOADING_SUFFIXES = ("_implementation", "_file", "_files")


def cleaned(settings: Any) -> Any:
    """Without what tells transformers where to find code, kernels or other files."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: False if key == "use_pretrained_backbone" else cleaned(value)
        for key, value in settings.items()
        if not (key in _LOADING_KEYS or key.startswith("_") or key.endswith(_LOADING_SUFFIXES))
    }


def read_config(settings: dict[str, Any]) -> Any:
    import transformers

    kind = settings.get("model_type")
    if "pretrained_cfg" in settings:
        raise ModelError(f"it is a model of timm: {MODULE_ADVICE}")
    if settings.get("quantization_config"):
        raise ModelError("it is already quantized: start from the float model")
    is_known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if settings.get("auto_map") and not (is_known and _named_class(settings.get("architectures"))):
        raise ModelError(f"it needs its own code, which exact8 does not run. If you trust that code, {MODULE_ADVICE}")
    if not is_known:
        raise ModelError(f"transformers {transformers.__version__} knows no model_type {quoted(str(kind))}")
    with tempfile.TemporaryDirectory() as stage, failing_as("transformers cannot read its config.json"):
        Path(stage, "config.json").write_text(json.dumps(cleaned(settings)), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(stage, trust_remote_code=False, local_files_only=True)


def model_class(config: Any, *, is_headless: bool) -> Any:
    import transformers

    named = _named_class(config.architectures)
    if config.architectures and not named and not is_headless:
        raise ModelError(f"transformers {transformers.__version__} has no class {quoted(str(config.architectures))}")
    if named and (not is_headless or named.__name__.endswith("EncoderModel")):
        return named
    if type(config) not in transformers.MODEL_MAPPING:
        raise ModelError("its config.json names no class under architectures")
    bare = transformers.MODEL_MAPPING[type(config)]
    return bare[0] if isinstance(bare, tuple) else bare


def _named_class(architectures: Any) -> Any:
    import transformers

    if not (isinstance(architectures, list) and architectures and isinstance(architectures[0], str)):
        return None
    with failing_as(f"transformers cannot import {quoted(architectures[0])}"):
        found = getattr(transformers, architectures[0], None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def load_model(kind: Any, config: Any, files: dict[str, Path]) -> Any:
    """In float32. A bare model whose pooler has no weights loses that pooler."""
    import torch

    weights = read_weights(files)
    with failing_as(f"transformers cannot build {kind.__name__}"):
        model, findings = kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, attn_implementation="eager",
            output_loading_info=True, ignore_mismatched_sizes=True,
        )  # fmt: skip
    if misfits := sorted(each if isinstance(each, str) else each[0] for each in findings["mismatched_keys"]):
        raise ModelError(f"its weight {quoted(misfits[0])} has another shape than its config.json implies")
    missing = sorted(findings["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None
    elif missing:
        raise ModelError(
            f"it lacks {len(missing)} of the weights of {kind.__name__}, such as {quoted(missing[0])}, which would be"
            " random: correct architectures in its config.json"
        )
    return model.float().eval()
