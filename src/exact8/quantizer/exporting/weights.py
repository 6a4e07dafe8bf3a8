"""Reads the PyTorch weights of a folder, and nothing but tensors."""

from __future__ import annotations

import pickle
from pathlib import Path

from exact8 import hub
from exact8.generation.folder import ModelFolder
from exact8.graph.model import quoted

from .quiet import failing_as
from .subject import Tensors

_NAMES = ("model.safetensors", "pytorch_model.bin")


def weight_files(folder: ModelFolder) -> dict[str, Path]:
    """By name. Only the first format that the folder has is downloaded."""
    for name in _NAMES:
        if path := folder.find(name):
            return {name: path}
        if (index := folder.settings(index_name := f"{name}.index.json")) is not None:
            shards = index.get("weight_map")
            if not shards or not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
                raise folder.error(index_name, "is damaged: weight_map must give a file for each weight")
            return {shard: _shard(folder, index_name, shard) for shard in sorted(set(shards.values()))}
    return {}


def _shard(folder: ModelFolder, index_name: str, name: str) -> Path:
    if not hub.stays_inside(name):
        raise folder.error(index_name, f"names {quoted(name)}, which is outside the folder")
    if (path := folder.find(name)) is None:
        raise folder.error(index_name, f"names {quoted(name)}, which is missing")
    return path


def read_weights(files: dict[str, Path]) -> Tensors:
    import torch
    from safetensors.torch import load_file

    weights = {}
    for name, path in files.items():
        with failing_as(f"{quoted(name)} cannot be read"):
            try:
                is_safe = name.endswith(".safetensors")
                weights.update(load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True))
            except pickle.UnpicklingError:  # PyTorch's message advises turning the check off.
                raise ValueError("it is damaged or holds more than tensors, and no code of a model is run") from None
    return weights
