"""The activations that a recurrent layer names in its attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..model import quoted
from ..tracing.tensor import Tensor, apply
from . import elementwise

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Each with the defaults of the parameters that it takes: alpha, or alpha and beta.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "sigmoid": (functools.partial(elementwise.function, "sigmoid"), ()),
    "tanh": (functools.partial(elementwise.function, "tanh"), ()),
    "softplus": (functools.partial(elementwise.function, "softplus"), ()),
    "softsign": (elementwise.softsign, ()),
    "relu": (elementwise.relu, ()),
    "leakyrelu": (elementwise.leaky_relu, (0.01,)),
    "thresholdedrelu": (elementwise.thresholded_relu, (1.0,)),
    "elu": (elementwise.elu, (1.0,)),
    "hardsigmoid": (elementwise.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: elementwise.function("tanh", x * beta) * alpha, (1.0, 1.0)),
}


def activations_problem(names: Sequence[str], count: int) -> str | None:
    if unknown := [name for name in names if name.lower() not in _FUNCTIONS]:
        return f"the activation {quoted(unknown[0])} is not supported"
    return f"it has {len(names)} activations, and must have {count}" if len(names) not in (0, count) else None


def activations_of(
    names: Sequence[str], defaults: Sequence[str], alphas: Sequence[float], betas: Sequence[float], directions: int
) -> list[Activation]:
    """One for each of the defaults. They apply to tensors whose last axes are [direction, batch, channel]."""
    names, count = names or [*defaults] * directions, len(defaults)
    supplies, chosen = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for name in names:
        function, usual = _FUNCTIONS[name.lower()]
        chosen.append(
            (function, {key: next(supplies[key], value) for key, value in zip(supplies, usual, strict=False)})
        )

    def activate(index: int, x: Tensor) -> Tensor:
        first, last = chosen[index], chosen[index - count]
        forward = first[0](x, **first[1])
        if first == last:
            return forward
        return apply("where", Tensor.constant([[[True]], [[False]]]), forward, last[0](x, **last[1]), mixed=True)

    return [functools.partial(activate, index) for index in range(count)]
