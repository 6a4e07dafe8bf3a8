"""Rewrites the table in docs/operators.md from the registry: python scripts/operator_table.py"""

from pathlib import Path

from exact8.graph import operators  # noqa: F401  Fills the registry.
from exact8.graph.registry import OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADER = "| Operator | Runs in |\n| --- | --- |\n"


def table() -> str:
    rows = []
    for name in sorted(OPERATORS, key=lambda name: ("." in name, name)):
        if not name.startswith(("exact8.", "tf.")):
            places = sorted({"NumPy" if entry.host else "kernels" for entry in OPERATORS[name]}, key=str.lower)
            rows.append(f"| `{name}` | {' or '.join(places)} |\n")
    return HEADER + "".join(rows)


def current_page() -> str:
    """The table is the last thing on the page."""
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + table()


if __name__ == "__main__":
    draft = PAGE.with_suffix(".tmp")
    draft.write_text(current_page(), encoding="utf-8")
    draft.replace(PAGE)
