"""`exact8 run`."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from exact8.graph.model import quoted
from exact8.hub import model_path
from exact8.numerics import Array
from exact8.quantizer.files import replacing

from .batches import run_all
from .destinations import check_destination
from .options import DataOptions, Inputs, Json, LoadOptions, Model
from .output import print_fields, print_json, print_table

_SHOWN_VALUES = 6


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to this .npz file.")] = None,
    *,
    data: DataOptions,
    load: LoadOptions,
    as_json: Json = False,
) -> None:
    """Run a model on arrays, images or text, and summarise or save its outputs."""
    path = model_path(model)
    check_destination("--output", output, [path, *(inputs or ())], [".npz"])
    session = load.session(path)
    names = [port.name for port in session.get_outputs()]
    arrays = dict(zip(names, run_all(session, inputs or (), data.preparation(model)), strict=True))
    if output:
        _save(output, arrays)
    summaries = [_summary(name, array) for name, array in arrays.items()]
    if as_json:
        print_json({"model": model, "outputs": summaries, "file": output and str(output)})
        return
    rows = [
        [*(summary[key] for key in ("name", "dtype", "shape", "min", "max", "mean")), _first_values(summary)]
        for summary in summaries
    ]
    print_table(["Output", "Type", "Shape", "Min", "Max", "Mean", "Values"], rows, numbers=["Min", "Max", "Mean"])
    if output:
        print_fields({"Wrote": output})


def _summary(name: str, array: Array) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return {
            "name": name,
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "size": array.size,
            "min": array.min().item() if array.size else None,
            "max": array.max().item() if array.size else None,
            "mean": float(array.mean(dtype=np.float64)) if array.size else None,
            "first": array.flat[:_SHOWN_VALUES].tolist(),
        }


def _first_values(summary: Mapping[str, Any]) -> str:
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in summary["first"]]
    return " ".join(shown + ["..."] * (summary["size"] > len(shown)))


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Not `np.savez`, which takes an output named "file" for its own argument."""
    for name in arrays:
        if not name.isprintable() or ".." in name.replace("\\", "/").split("/"):
            raise ValueError(f"the output {quoted(name)} has a name that is not safe in an .npz file")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
