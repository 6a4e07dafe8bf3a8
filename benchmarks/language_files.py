"""Builds SmolLM2-135M in each form that `language.py` runs, in the cache folder of `workloads.py`."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import no_telemetry  # noqa: F401
from inputs import SMOLLM2
from workloads import cache_folder, model_path

_SETTINGS = ("*.json", "*.jinja")


def _built(name: str, build: Callable[[Path], object]) -> Path:
    if not (target := cache_folder() / name).exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            build(Path(scratch, name))
            Path(scratch, name).replace(target)
    return target


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def checkpoint() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM2, allow_patterns=[*_SETTINGS, "model.safetensors", "merges.txt"]))


def genai_folder(bits: int) -> Path:
    def build(target: Path) -> None:
        options = "-p", f"int{bits}", "-e", "cpu", "--extra_options", "hf_token=false", "accuracy_level=4"
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
        _run(*builder, "-i", checkpoint(), "-o", target, "-c", target.with_name("cache"), *options)

    return _built(f"smollm2-genai-int{bits}", build)


def optimum_folder(variant: str) -> Path:
    """`float` or `dynamic`."""

    def build(target: Path) -> None:
        target.mkdir()
        (target / "model.onnx").hardlink_to(model_path("smollm2", variant))
        for pattern in _SETTINGS:
            for file in checkpoint().glob(pattern):
                shutil.copyfile(file, target / file.name)

    return _built(f"smollm2-optimum-{variant}", build)


def gguf_file(llama_cpp: Path, bits: int) -> Path:
    def convert(target: Path) -> None:
        _run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", checkpoint(), "--outfile", target, "--outtype", "f16")

    def quantize(target: Path) -> None:
        _run(llama_cpp / "build/bin/llama-quantize", _built("smollm2-f16.gguf", convert), target, f"Q{bits}_0")

    return _built(f"smollm2-Q{bits}_0.gguf", quantize)
