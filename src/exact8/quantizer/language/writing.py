"""From a folder of safetensors to one with a quantized model.onnx."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from exact8.generation.folder import ModelFolder
from exact8.generation.settings import read_settings
from exact8.numerics import Array
from exact8.progress import Progress, ignore_progress
from exact8.runtime import resolve_threads

from ..companions import copy_companions
from ..exclusions import Exclusions
from ..result import LayerResult, QuantizationResult, tracked
from ..settings import check_bits
from ..writing import write_model
from .allocation import allocate
from .architecture import EMBEDDING, HEAD, Architecture, in_layer
from .assembly import GENAI_CONFIG, MODEL_FILE, constants_of, decoder_graph, genai_config
from .blocks import Blocks
from .checkpoint import Checkpoint
from .fitting import RoundedLayer, balance, round_layer
from .forward import Layer, by_sequence
from .shelf import Shelf
from .survey import Survey, survey
from .tables import Agreement, Pair, RoundedTables
from .texts import Sample, sample_of

_POOR_DIVERGENCE = {4: 0.25, 8: 0.02}
_FEW_TOKENS = 4096
_BLAMED = 3
_PEER_HEAD_MULTIPLE = 16


def write_language_model(
    folder: ModelFolder, draft: Path, *, bits: int = 8, texts: Sequence[str] | None = None,
    exclude: Exclusions | None = None, threads: int | None = None, measure: bool = True,
    progress: Progress = ignore_progress,
) -> QuantizationResult:  # fmt: skip
    """Fills the empty folder `draft`. With no `texts`, the model writes its own.

    A layer that `exclude` accepts stays in float, and a tied table does if either of its names is accepted.
    """
    check_bits(bits)
    thread_count, checkpoint = resolve_threads(threads), Checkpoint(folder)
    design = checkpoint.architecture
    matrices = {name: shape for name, shape in design.shapes().items() if len(shape) == 2}
    excluded = {name for name in dict.fromkeys([*matrices, HEAD]) if exclude and exclude(name)}
    if exclude:
        exclude.check_all_used()
    if design.is_tied and HEAD in excluded:
        excluded.add(EMBEDDING)
    shapes = {name: shape for name, shape in matrices.items() if name not in excluded}
    config = genai_config(design, read_settings(folder))
    checkpoint.check_values()
    copy_companions(folder, draft)
    with (
        threadpool_limits(thread_count),
        np.errstate(all="ignore"),  # An overflow is refused where it shows.
        tempfile.TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch,
    ):
        sample = sample_of(folder, checkpoint, texts, Path(scratch, "caches"), progress)
        found = survey(checkpoint, sample.tokens[: sample.fitted], Path(scratch, "inputs"), progress)
        widths = allocate(found.costs, shapes) if bits == 4 else dict.fromkeys(shapes, bits)
        constants = Shelf(Path(scratch, "constants"))
        agreement = _round_all(checkpoint, sample, found, widths, constants, measure, progress)
        progress("writing", 0, None)
        write_model(decoder_graph(design, constants.all()), draft / MODEL_FILE)
    (draft / GENAI_CONFIG).write_text(json.dumps(config, indent=4) + "\n", "utf-8")

    warnings = list(_input_warnings(design, sample, has_texts=texts is not None))
    if agreement and not agreement.divergence <= _POOR_DIVERGENCE[bits]:
        warnings.append(_blame(agreement.divergence, found.costs, widths))
    divergence, top1 = agreement or (None, None)
    layers = tuple(_layer_result(design, name, widths) for name in dict.fromkeys([*matrices, HEAD]))
    return QuantizationResult(
        draft / MODEL_FILE, layers, sample.fitted, divergence=divergence, top1_agreement=top1, warnings=tuple(warnings)
    )


def _round_all(
    checkpoint: Checkpoint, sample: Sample, found: Survey, widths: Mapping[str, int], constants: Shelf, measure: bool,
    progress: Progress,
) -> Agreement | None:  # fmt: skip
    """The held-out sequences go through each layer twice: as it was, and as it is rounded."""
    progress("rounding the vocabulary", 0, None)
    tables, count = RoundedTables(checkpoint, found, widths), checkpoint.architecture.layers
    for name, value in tables.constants():
        constants.put(name, value)
    x = tables.embedded(sample.tokens[: sample.fitted]).exact
    held_out = tables.embedded(sample.tokens[sample.fitted :]) if measure else None
    for index in tracked(range(count), count, "rounding the layers", progress):
        layer = Layer.read(checkpoint, index)
        balance(layer, found.factors)
        blocks = round_layer(layer, x, widths)
        for name, value in _layer_constants(layer, blocks):
            constants.put(name, value)
        if held_out:
            held_out = Pair(*map(by_sequence, (layer, RoundedLayer.of(layer, blocks)), held_out))
        del layer, blocks
    if not held_out:
        return None
    progress("comparing with the float model", 0, None)
    return tables.agreement(held_out)


def _layer_constants(layer: Layer, blocks: Mapping[str, Blocks]) -> Iterator[tuple[str, Array]]:
    for name, weights in layer.weights.items():
        yield from constants_of(in_layer(layer.index, name), blocks.get(name, weights)).items()
    for name, bias in layer.biases.items():
        yield in_layer(layer.index, f"{name}.bias"), bias


def _layer_result(design: Architecture, name: str, widths: Mapping[str, int]) -> LayerResult:
    op = "Gather" if name == EMBEDDING else "MatMul"
    if (bits := widths.get(EMBEDDING if name == HEAD and design.is_tied else name)) is None:
        return LayerResult(name, op, "float", "it is excluded")
    return LayerResult(name, op, "4-bit blocks" if bits == 4 else "8-bit blocks")


def _input_warnings(design: Architecture, sample: Sample, *, has_texts: bool) -> Iterator[str]:
    if has_texts and sample.tokens.size < _FEW_TOKENS:
        yield (
            f"The calibration text gave only {sample.tokens.size:,} tokens. With fewer than {_FEW_TOKENS:,}, "
            "it is better to give none, so that the model writes its own."
        )
    if design.head_size % _PEER_HEAD_MULTIPLE:
        yield (
            f"ONNX Runtime cannot run this model, since its heads have {design.head_size} features, "
            f"which is no multiple of {_PEER_HEAD_MULTIPLE}."
        )


def _blame(divergence: float, costs: Mapping[str, float], widths: Mapping[str, int]) -> str:
    worst = sorted(widths, key=lambda name: -costs[name] / 4 ** widths[name])[:_BLAMED]
    advice = "Use 8 bits, or exclude them" if 4 in widths.values() else "Exclude them to keep them in float"
    return (
        f"The result is poor: its KL divergence from the float model is {divergence:.3g}. "
        f"The layers that are estimated to lose most are {', '.join(worst)}. {advice}."
    )
