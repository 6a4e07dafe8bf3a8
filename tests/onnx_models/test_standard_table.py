"""The documented table of operators is the registry's."""

import runpy
from pathlib import Path


def test_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operator_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"](), "run scripts/operator_table.py"
