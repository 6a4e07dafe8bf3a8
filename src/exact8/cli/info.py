"""`exact8 info`."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from exact8 import __version__
from exact8.frontend.source import open_source
from exact8.graph.model import Port
from exact8.graph.ports import described, type_name
from exact8.hub import model_path
from exact8.isa import available_isas, current_choice
from exact8.jit import cache
from exact8.runtime import resolve_threads

from .options import MODEL_HELP, Json, LoadOptions
from .output import print_fields, print_json, print_table


def info(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    *,
    load: LoadOptions,
    as_json: Json = False,
) -> None:
    """Show the version, CPU, back ends, threads and kernel cache, and a model's inputs and outputs."""
    if model is None and (load.input_names or load.output_names):
        raise ValueError("--input-name and --output-name need a MODEL")
    choice = current_choice()
    fields = {
        "version": __version__,
        "python": platform.python_version(),
        "cpu": cpu_name(),
        "isa": choice.isa.name,
        "reason": choice.reason,
        "isas": list(available_isas()),
        "threads": resolve_threads(load.threads),
        "cache": str(cache.folder()),
    }
    ports = {}
    if model is not None:
        graph = load.session(path := model_path(model))._loaded.model.graph
        fields["model"] = model
        ports = {"inputs": graph.inputs, "outputs": _with_types(graph.outputs, path)}
    if as_json:
        by_role = {role: list(map(asdict, described(each))) for role, each in ports.items()}
        print_json(fields | {"passed_over": choice.passed_over} | by_role)
        return
    passed_over = {f"not {name}": why for name, why in choice.passed_over.items()}
    lines = list((fields | {"isas": ", ".join(available_isas())}).items())
    after_reason = list(fields).index("reason") + 1
    print_fields(dict(lines[:after_reason]) | passed_over | dict(lines[after_reason:]))
    if ports:
        rows = [
            [role.removesuffix("s"), port.name, type_name(port.dtype), _shape(port)]
            for role, each in ports.items()
            for port in each
        ]
        print_table(["", "Name", "Type", "Shape"], rows)


def _with_types(outputs: Sequence[Port], path: Path) -> Sequence[Port]:
    """A GraphDef declares no outputs, so a session has only their names."""
    if not (source := open_source(path, memory_map=True)).is_graphdef:
        return outputs
    from exact8.tf.graphdef import typed_outputs  # An ONNX model need not wait for this.

    return typed_outputs(bytes(source.data), source.is_text_graphdef, [port.name for port in outputs])


def _shape(port: Port) -> str:
    if port.shape is None:
        return "not declared"
    return f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
