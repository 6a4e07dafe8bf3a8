"""`exact8 demo`."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table

from exact8.demo.comparison import Comparison, compare
from exact8.isa import current_isa
from exact8.runtime import resolve_threads


def demo() -> None:
    """Classify handwritten digits in int8, and compare accuracy and speed with NumPy float32."""
    isa = current_isa()
    resolve_threads(None)  # A bad setting is reported before any output.
    console = Console(markup=False, highlight=False)
    with console.status("Compiling kernels and measuring"):
        result = compare()

    console.print(f"{result.digits} handwritten digits that the network was not trained on", style="bold")
    for name, correct in (("int8", result.int8_correct), ("float32", result.float_correct)):
        console.print(f"  {name + ' accuracy':<18}{correct / result.digits:.1%} ({correct})")
    console.print(f"  {'same answer':<18}{result.agreed / result.digits:.1%} ({result.agreed})")
    console.print(f"  {'back end':<18}{isa.name}")
    console.print(_speed_table(result))
    console.print("Times are for all the digits, on one thread. NumPy convolves by im2col + BLAS.", style="dim")
    console.print("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.", style="dim")


def _speed_table(result: Comparison) -> Table:
    table = Table("Operator", box=box.SIMPLE_HEAD)
    for heading in ("exact8\nms", "NumPy\nms", "Speed-up"):
        table.add_column(heading, justify="right")
    for timing in result.timings:
        ours, theirs = timing.int8_seconds, timing.float_seconds
        table.add_row(timing.operator, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.1f}x")
    return table
