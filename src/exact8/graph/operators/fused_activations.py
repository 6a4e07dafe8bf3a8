"""The products that ONNX Runtime's optimiser has joined with an activation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..registry import Quantizations, one_of, operator
from ..tracing import quantized
from ..tracing.tensor import Tensor
from . import elementwise, linear
from .convolutions import CONVOLUTION_CHECKS
from .elementwise import function
from .transformer import plus

# Each with the names of the parameters that follow its input.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Celu": (elementwise.celu, ("alpha",)),
    "Clip": (quantized.clamp, ("low", "high")),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (elementwise.hard_swish, ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (lambda x, alpha, beta: function("softplus", x * beta) * alpha, ("alpha", "beta")),
    "Relu": (elementwise.relu, ()),
    "ScaledTanh": (lambda x, alpha, beta: function("tanh", x * beta) * alpha, ("alpha", "beta")),
    "Selu": (elementwise.selu, ("alpha", "gamma")),
    "Sigmoid": (functools.partial(function, "sigmoid"), ()),
    "Softplus": (functools.partial(function, "softplus"), ()),
    "Softsign": (elementwise.softsign, ()),
    "Tanh": (functools.partial(function, "tanh"), ()),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
}


def _parameter_names(given: Mapping[str, Any]) -> tuple[str, ...]:
    return _ACTIVATIONS.get(given.get("activation", ""), _ACTIVATIONS[""])[1]


def _listed_parameters_problem(given: Mapping[str, Any]) -> str | None:
    count = len(_parameter_names(given))
    return (
        f"its activation needs {count} activation_params" if len(given.get("activation_params", ())) < count else None
    )


def _named_parameters_problem(given: Mapping[str, Any]) -> str | None:
    missing = [name for name in _parameter_names(given) if f"activation_{name}" not in given]
    return f"activation_{missing[0]} is missing" if missing else None


@operator(
    "com.microsoft.FusedConv", takes_codes=Quantizations.ANY,
    checks=[*CONVOLUTION_CHECKS, one_of("activation", _ACTIVATIONS), _listed_parameters_problem],
)  # fmt: skip
def fused_conv(
    x: Tensor, w: Tensor, b: Tensor | None = None, z: Tensor | None = None, *, activation: str = "",
    activation_params: Sequence[float] = (), auto_pad: str = "NOTSET", dilations: Sequence[int] = (), group: int = 1,
    kernel_shape: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Tensor:  # fmt: skip
    """Z is added before the activation."""
    y = linear.conv(
        x, w, b, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    activate, names = _ACTIVATIONS[activation]
    return activate(plus(y, "Z", z), **dict(zip(names, activation_params, strict=False)))


@operator(
    "com.microsoft.FusedGemm", takes_codes=Quantizations.ANY,
    checks=[one_of("activation", [name for name in _ACTIVATIONS if name != "Clip"]), _named_parameters_problem],
)  # fmt: skip
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", activation_alpha: float = 0.0,
    activation_beta: float = 0.0, activation_gamma: float = 0.0, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    activate, names = _ACTIVATIONS[activation]
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activate(y, **{name: parameters[name] for name in names})
