"""Sizes that stay open while a plan is made, and are bound at each run.

An `OpenSize` stands wherever an `int` can. Arithmetic on it builds an expression. A comparison is answered from
the example that is being planned, and leaves a guard, unless the answer is already certain. Using it as a plain
number, as `range` or NumPy does, *pins* it: the plan then serves only that value.

So code that knows nothing of open sizes is still right. The functions here let it ask without leaving a guard.
"""

from .compiled import SizeFunction
from .expression import OpenSize
from .queries import (
    derived,
    is_open,
    maximum,
    minimum,
    one_if_at_least,
    quotient,
    same,
    same_shape,
    surely_at_least,
    typical,
)
from .scope import SizeScope, example_of

__all__ = [
    "OpenSize", "SizeFunction", "SizeScope", "derived", "example_of", "is_open", "maximum", "minimum",
    "one_if_at_least", "quotient", "same", "same_shape", "surely_at_least", "typical",
]  # fmt: skip
