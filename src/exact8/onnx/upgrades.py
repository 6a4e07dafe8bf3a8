"""Rewrites the nodes whose form or meaning changed between the oldest opset and the base one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from exact8.graph.model import Graph, Node, Port
from exact8.graph.operators.dtypes import DTYPES, NUMBERS
from exact8.graph.tracing.tensor import INT64

from .opsets import NEWEST_OPSET
from .replacement import Replacement

Upgrade: TypeAlias = Callable[[Replacement], None]

UPGRADES: dict[str, tuple[int, Upgrade]] = {}
"""Each with the last opset that needs it."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def upgrade_for(node: Node) -> Upgrade | None:
    last_opset, upgrade = UPGRADES.get(node.op, (0, None))
    return upgrade if node.opset <= last_opset else None


def _upgrade(op: str, until: int = NEWEST_OPSET) -> Callable[[Upgrade], Upgrade]:
    def register(upgrade: Upgrade) -> Upgrade:
        UPGRADES[op] = until, upgrade
        return upgrade

    return register


@_upgrade("Slice", until=9)
def _slice(new: Replacement) -> None:
    bounds = [new.take_list("starts", int), new.take_list("ends", int)]
    axes = new.take_list("axes", int, ())
    new.finish("Slice", *new.inputs(1), *map(new.constant, [*bounds, axes] if axes else bounds))


@_upgrade("DynamicSlice", until=9)
def _dynamic_slice(new: Replacement) -> None:
    new.finish("Slice", *new.node.inputs)


@_upgrade("TopK", until=9)
def _top_k(new: Replacement) -> None:
    new.finish("TopK", *new.inputs(1), new.constant([new.take("k", int)]))


@_upgrade("Pad", until=10)
def _pad(new: Replacement) -> None:
    (x,), pads, value = new.inputs(1), new.take_list("pads", int), new.take("value", float, 0.0)
    new.finish("Pad", x, new.constant(pads), new.constant(value, new.float_type(x)))


@_upgrade("Clip", until=10)
def _clip(new: Replacement) -> None:
    (x,), bounds = new.inputs(1), (new.take("min", float, -_FLOAT32_MAX), new.take("max", float, _FLOAT32_MAX))
    new.finish("Clip", x, *(new.constant(bound, new.float_type(x)) for bound in bounds))


@_upgrade("Scatter")
def _scatter(new: Replacement) -> None:
    new.finish("ScatterElements", *new.node.inputs)


@_upgrade("Dropout", until=9)
def _dropout(new: Replacement) -> None:
    """The mask had the input's type."""
    (x,), outputs = new.inputs(1), new.node.outputs
    if len(outputs) != 2 or not outputs[1]:
        new.finish("Dropout", x)
        return
    new.finish("Dropout", x, outputs=[outputs[0], mask := new.fresh("mask")])
    new.graph.nodes.append(new.new_node("Cast", [mask], outputs[1:], to=NUMBERS[new.float_type(x)]))


@_upgrade("BatchNormalization", until=8)
def _batch_normalization(new: Replacement) -> None:
    """Without `spatial`, each element of an example has parameters of its own."""
    if new.take("spatial", int, 1):
        new.finish("BatchNormalization", *new.node.inputs)
        return
    x, scale, bias, mean, variance = new.inputs(5)
    new.take("momentum", float, 0.9)
    epsilon = new.constant(new.take("epsilon", float, 1e-5), new.float_type(x))
    factor = new.add("Div", scale, new.add("Sqrt", new.add("Add", variance, epsilon)))
    new.finish("Add", new.add("Mul", new.add("Sub", x, mean), factor), bias, outputs=[new.output()])


@_upgrade("Upsample")
def _upsample(new: Replacement) -> None:
    if new.node.opset < 9:
        _finish_resize(new, new.inputs(1)[0], new.constant(new.take_list("scales", float), np.float32))
    else:
        _finish_resize(new, *new.inputs(2))


@_upgrade("Resize", until=10)
def _resize(new: Replacement) -> None:
    """The nearest element was the one above along an axis that shrinks, and the one below along one that grows."""
    x, scales = new.inputs(2)
    if new.node.attributes.get("mode", "nearest") == "nearest":
        one, no_region = new.constant(1, np.float32), new.constant([], np.float32)
        shrinking, scales = new.add("Min", scales, one), new.add("Max", scales, one)
        x = new.add("Resize", x, no_region, shrinking, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
    _finish_resize(new, x, scales)


def _finish_resize(new: Replacement, x: str, scales: str) -> None:
    no_region = new.constant([], np.float32)
    new.finish("Resize", x, no_region, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@_upgrade("Scan", until=8)
def _scan(new: Replacement) -> None:
    """Every input and output had a batch axis in front, so an outer Scan goes along that."""
    lengths, *inputs = new.node.inputs or [""]
    if lengths:
        raise new.refusal("sequence_lens is not supported")
    attributes = {"body": new.take("body", Graph), "num_scan_inputs": new.take("num_scan_inputs", int)}
    if directions := new.take_list("directions", int, ()):
        attributes["scan_input_directions"] = directions
    example, results = [new.fresh("example") for _ in inputs], [new.fresh("result") for _ in new.node.outputs]
    ports = ([Port(name, None, None) for name in names] for names in (example, results))
    body = Graph([new.new_node("Scan", example, results, **attributes)], {}, *ports)
    new.finish("Scan", *inputs, body=body, num_scan_inputs=len(inputs))


@_upgrade("ConstantFill", until=9)
def _constant_fill(new: Replacement) -> None:
    """PyTorch writes it for a recurrent layer's first state."""
    (x,), shape = new.inputs(0, 1), new.take_list("shape", int, ())
    if (dtype := DTYPES.get(new.take("dtype", int, 1))) is None:
        raise new.refusal("its dtype is not supported")
    is_shape = new.take("input_as_shape", int, 0)
    sizes = new.constant(shape) if not x else new.add("Cast", x, to=NUMBERS[INT64]) if is_shape else new.add("Shape", x)
    if extra := new.take_list("extra_shape", int, ()):
        sizes = new.add("Concat", sizes, new.constant(extra), axis=0)
    new.finish("Expand", new.constant(new.take("value", float, 0.0), dtype), sizes)


@_upgrade("Affine", until=9)
def _affine(new: Replacement) -> None:
    _finish_scaling(new, new.take("alpha", float, 1.0), new.take("beta", float, 0.0))


@_upgrade("ImageScaler", until=9)
def _image_scaler(new: Replacement) -> None:
    _finish_scaling(new, new.take("scale", float, 1.0), np.reshape(new.take_list("bias", float, ()) or 0, (-1, 1, 1)))


def _finish_scaling(new: Replacement, scale: float, bias: object) -> None:
    (x,) = new.inputs(1)
    dtype = new.float_type(x)
    new.finish("Add", new.add("Mul", x, new.constant(scale, dtype)), new.constant(bias, dtype))
