"""Builds an ONNX graph whose inputs have open axes, with seeded choices, and makes feeds for it."""

import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64
END, POSITIONS = 2**63 - 1, 80


@dataclass(frozen=True, eq=False)
class Axis:
    """An open axis. It is about as long as the product of its roots, which are the inputs' axes."""

    roots: tuple[str, ...]
    name: str | None = None


@dataclass(frozen=True)
class Value:
    """A float32 tensor. Each of its dims is an int or an Axis."""

    name: str
    dims: tuple

    @property
    def rank(self):
        return len(self.dims)

    @property
    def open_axes(self):
        return [at for at, dim in enumerate(self.dims) if isinstance(dim, Axis)]

    def dims_with(self, axis, dim):
        return (*self.dims[:axis], dim, *self.dims[axis + 1 :])


def like(*dims):
    """A new open axis, about as long as their product."""
    return Axis(tuple(root for dim in dims if isinstance(dim, Axis) for root in dim.roots))


class OpenGraph:
    def __init__(self, seed, label):
        self.rng, self._data = random.Random(f"{label} {seed}"), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.values, self.axes = [], [], {}, [], {}
        self.outputs, self.may_pin = [], False

    def model(self, sizes=None):
        """With open axes, or with these sizes written as numbers."""
        sizes, types = sizes or {axis: axis for axis in self.axes}, {np.float32: FLOAT, np.int64: INT64}
        inputs = [
            helper.make_tensor_value_info(name, types[dtype], self.shape(name, sizes))
            for name, (dtype, _) in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(name, FLOAT, None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def shape(self, name, sizes):
        return tuple(sizes[dim.name] if isinstance(dim, Axis) else dim for dim in self.inputs[name][1])

    def feeds(self, sizes):
        rng, feeds = np.random.default_rng(list(sizes.values())), {}
        for name, (dtype, _) in self.inputs.items():
            shape = self.shape(name, sizes)
            feeds[name] = rng.standard_normal(shape, np.float32) if dtype is np.float32 else rng.integers(0, 2, shape)
        return feeds

    def elements(self, sizes):
        """Roughly how many the largest tensor has."""

        def length(dim):
            return dim if isinstance(dim, int) else 1 + math.prod(sizes[root] + 1 for root in dim.roots)

        return max(math.prod(map(length, value.dims)) for value in self.values)

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def axis(self, name):
        return self.axes.setdefault(name, Axis((name,), name))

    def input(self, dims, dtype=np.float32):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = dtype, dims
        return self.value(name, dims)

    def value(self, name, dims):
        self.values.append(Value(name, tuple(dims)))
        return self.values[-1]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def floats(self, *shape):
        return self._data.standard_normal(shape, np.float32) / np.float32(2)

    def codes(self, *shape):
        return self._data.integers(-128, 128, shape, np.int8)

    def node(self, op, *inputs, outputs=1, **attributes):
        """The name of its result, or a list of them. Inputs are values, names or constants."""
        names = [x.name if isinstance(x, Value) else x if isinstance(x, str) else self._literal(x) for x in inputs]
        results = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
        domain, _, op = op.rpartition(".")
        self.nodes.append(helper.make_node(op, names, results, results[0], domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def _literal(self, x):
        return self.constant(np.float32(x) if isinstance(x, float) else x)

    def op(self, dims, op, *inputs, **attributes):
        return self.value(self.node(op, *inputs, **attributes), dims)

    def length(self, x, axis):
        """As a scalar."""
        return self.node("Gather", self.node("Shape", x), axis)

    def size(self, x, axis):
        """As a vector of one."""
        match self.rng.randrange(3):
            case 0:
                return self.node("Unsqueeze", self.length(x, axis), [0])
            case 1:
                return self.node("Slice", self.node("Shape", x), [axis], [axis + 1])
        return self.node("Shape", x, start=axis, end=axis + 1)

    def sizes(self, x, axes):
        return [self.size(x, axis) for axis in axes]

    def vector(self, *items):
        return self.node("Concat", *[[item] if isinstance(item, int) else item for item in items], axis=0)

    def any_axis(self, x):
        """Mostly an open one."""
        return self.rng.choice(x.open_axes if x.open_axes and self.chance(0.8) else range(x.rank))

    def transposed(self, x, perm):
        if list(perm) == list(range(x.rank)):
            return x
        return self.op([x.dims[axis] for axis in perm], "Transpose", x, perm=list(perm))

    def shuffled(self, x):
        return self.transposed(x, self.rng.sample(range(x.rank), x.rank))

    def arranged(self, x, rank, fixed):
        """With this rank, and a fixed size in the given place."""
        while x.rank < rank:
            x = self.op((1, *x.dims), "Unsqueeze", x, [0])
        has_fixed = len(x.open_axes) < x.rank
        while x.rank > rank - (not has_fixed):
            axis = x.open_axes[0] if x.open_axes else 0
            x = self.op(x.dims[:axis] + x.dims[axis + 1 :], "ReduceSum", x, [axis], keepdims=0)
        if not has_fixed:
            x = self.op((*x.dims, 8), "Mul", self.node("Unsqueeze", x, [-1]), self.floats(8))
        axis = max(range(rank), key=lambda at: (isinstance(x.dims[at], int) and x.dims[at], at == fixed))
        others = [at for at in range(rank) if at != axis]
        return self.transposed(x, [*others[:fixed], axis, *others[fixed:]])

    def sequence(self, x):
        return self.arranged(x, 3, 2)

    def images(self, x):
        x = self.arranged(x, self.pick(4, 4, 4, 3) if x.rank == 4 else self.pick(3, 3, 4), 1)
        return self.transposed(x, (2, 1, 0, 3)) if x.rank == 4 and x.dims[2] == 1 and self.chance() else x

    def quantized(self, x):
        parameters = self.pick(0.031, 0.047), self.pick(np.uint8(120), np.int8(-3))
        return self.op(x.dims, "DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters)

    def sometimes_quantized(self, x):
        return self.quantized(x) if self.chance(0.4) else x

    def weights(self, *shape, axis=None):
        """Dequantized, with one scale or one for each index of an axis."""
        if axis is None:
            return self.node("DequantizeLinear", self.codes(*shape), 0.004, np.int8(self.pick(0, 0, 5)))
        return self.node("DequantizeLinear", self.codes(*shape), abs(self.floats(shape[axis])) / 50, axis=axis)

    def fed_like(self, x, dims):
        """An input if these are axes of the inputs, and otherwise the mean of `x` where `dims` has a 1."""
        if all(isinstance(dim, int) or dim.name for dim in dims):
            return self.input(tuple(dims))
        return self.op(dims, "ReduceMean", x, np.int64([at for at, dim in enumerate(dims) if dim == 1]),
                       noop_with_empty_axes=1)  # fmt: skip
