"""A typed vector language over LLVM IR, and its compiler. The only importer of llvmlite."""

from .compiler import address, assembly, bound_call, function, host_architecture, host_features
from .control import loop, repeat, strips, when, while_
from .kernel import Kernel, Target
from .lanes import first_lanes, fold, fold_each, interleave, transpose
from .memory import Pointer, align_spills, effect, stack
from .shielding import shielded
from .types import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Type
from .values import (
    Operand,
    Value,
    Var,
    add_saturating,
    clamp,
    concatenate,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
    shuffle,
    subtract_saturating,
    unify,
)

__all__ = [
    "BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64",
    "Kernel", "Operand", "Pointer", "Target", "Type", "Value", "Var",
    "add_saturating", "address", "align_spills", "assembly", "bound_call", "clamp", "concatenate", "constant",
    "effect", "first_lanes", "fold", "fold_each", "function", "host_architecture", "host_features", "interleave",
    "intrinsic", "loop", "maximum", "minimum", "repeat", "select", "shielded", "shuffle", "stack", "strips",
    "subtract_saturating", "transpose", "unify", "when", "while_",
]  # fmt: skip
