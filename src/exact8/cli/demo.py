"""`exact8 demo`."""

from __future__ import annotations

from exact8.isa import current_isa
from exact8.runtime import resolve_threads

from . import output


def demo() -> None:
    """Classify handwritten digits with an int8 ONNX model, and compare with NumPy float32."""
    from exact8.demo.comparison import compare  # It imports onnx, which would slow every command's start.

    isa = current_isa()
    resolve_threads(None)  # A bad setting is reported before any output.
    console = output.console()
    with console.status("Compiling kernels and measuring"):
        result = compare()

    console.print(f"{result.digits} handwritten digits that the network was not trained on", style="bold")
    for name, correct in (("int8", result.int8_correct), ("float32", result.float_correct)):
        console.print(f"  {name + ' accuracy':<18}{correct / result.digits:.1%} ({correct})")
    console.print(f"  {'same answer':<18}{result.agreed / result.digits:.1%} ({result.agreed})")
    console.print(f"  {'back end':<18}{isa.name}")
    rows = [
        [operator, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.1f}x"]
        for operator, ours, theirs in result.timings
    ]
    headings = ["exact8 ms", "NumPy ms", "Speed-up"]
    output.print_table(["Operator", *headings], rows, numbers=headings)
    console.print("Times are for all the digits, on one thread. NumPy convolves by im2col + BLAS.", style="dim")
    console.print("Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.", style="dim")
