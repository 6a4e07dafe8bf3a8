"""Rewrites the table in docs/operators.md from the registry and the reader: python scripts/operator_table.py"""

from pathlib import Path

from onnx import defs

from exact8.graph import operators  # noqa: F401  Fills the registry.
from exact8.graph.registry import OPERATORS
from exact8.onnx.function_bodies import has_body
from exact8.onnx.opsets import NEWEST_OPSET
from exact8.onnx.sequences import SEQUENCE_OPERATORS
from exact8.onnx.upgrades import UPGRADES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADER = "| Operator | Runs in |\n| --- | --- |\n"


def places() -> dict[str, str]:
    """The registry comes last, since the reader leaves alone what it runs."""
    schemas = [each for each in defs.get_all_schemas_with_history() if each.since_version <= NEWEST_OPSET]
    found = {each.name: "the nodes of ONNX's function body" for each in schemas if not each.domain and has_body(each)}
    found |= dict.fromkeys([*UPGRADES, *SEQUENCE_OPERATORS], "the nodes that it is rewritten to")
    for name, entries in OPERATORS.items():
        found[name] = " or ".join(sorted({"NumPy" if entry.host else "kernels" for entry in entries}, key=str.lower))
    return {name: place for name, place in found.items() if not name.startswith(("exact8.", "tf.", "tflite."))}


def table() -> str:
    rows = sorted(places().items(), key=lambda row: ("." in row[0], row[0]))
    return HEADER + "".join(f"| `{name}` | {place} |\n" for name, place in rows)


def current_page() -> str:
    """The table is the last thing on the page."""
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + table()


if __name__ == "__main__":
    draft = PAGE.with_suffix(".tmp")
    draft.write_text(current_page(), encoding="utf-8")
    draft.replace(PAGE)
