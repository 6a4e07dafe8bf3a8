"""Random QDQ graphs, fused by us and run node by node by ONNX Runtime. Their numbers are exact in float32."""

import numpy as np
import pytest
from text_models import S8, U8, Model, zero_points

SIZE = 4
"""Of each of the four axes, so that any tensor fits any node, and a mistaken axis changes only the values."""


class RandomGraph:
    def __init__(self, seed):
        self.rng, self.nodes, self.live = np.random.default_rng(seed), [], ["x"]
        self.tensors = {"x": np.float32(self.rng.integers(-200, 200, (SIZE,) * 4) / 8)}
        self.activations = [self.rounded("x")]
        for _ in range(3):
            x = self.product(self.pick(self.activations[-1], *self.activations))
            for _ in range(self.rng.integers(4)):
                x = self.follower(x)
            self.activations.append(self.rounded(x))

    def model(self):
        outputs = [f"t{index}" for index in range(len(self.nodes) - 1) if self.rng.random() < 0.1]
        return Model(
            "\n".join(self.nodes), " ".join(self.live), " ".join([*outputs, self.activations[-1]]), **self.tensors
        )

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tensor(self, value):
        name = f"c{len(self.tensors)}"
        self.tensors[name] = value
        self.live += [name] * (self.rng.random() < 0.1)
        return name

    def node(self, text):
        self.nodes.append(f"t{len(self.nodes)} = {text}")
        return f"t{len(self.nodes) - 1}"

    def rounded(self, x):
        shape, axis = self.pick((), (), (SIZE,)), self.rng.integers(-4, 4)
        scale = self.tensor(np.float32(2.0 ** self.rng.integers(-2, 1, shape) * self.pick(1, 1, -1)))
        zero_point = self.tensor(zero_points(self.rng, self.pick(U8, S8), *shape))
        codes = self.node(f"QuantizeLinear<axis={axis}>({x}, {scale}, {zero_point})")
        return self.node(f"DequantizeLinear<axis={axis}>({codes}, {scale}, {zero_point})")

    def weights(self, *shape):
        dtype, each = self.pick(U8, S8), self.pick((), (SIZE,))
        axis = self.pick(*(axis for axis, size in enumerate(shape) if size == SIZE))
        zero_point = zero_points(self.rng, dtype, *each)
        codes = self.rng.integers(-6, 6, shape) + zero_point.reshape(-1, *[1] * (len(shape) - 1 - axis))
        parts = codes.astype(dtype), np.float32(2.0 ** self.rng.integers(-3, -1, each)), zero_point
        return self.node(f"DequantizeLinear<axis={axis}>({', '.join(map(self.tensor, parts))})")

    def product(self, x):
        group, other = self.pick(1, 2, 4), self.pick(*self.activations)
        filters = SIZE, SIZE // group, 3, 1
        return self.node(
            self.pick(
                lambda: f"Conv<group={group}, pads=[1, 0, 1, 0]>({x}, {self.weights(*filters)}, {self.weights(SIZE)})",
                lambda: f"MatMul({x}, {self.weights(SIZE, SIZE)})",
                lambda: f"MatMul({self.weights(SIZE, SIZE, SIZE)}, {x})",
                lambda: f"MatMul({x}, {other})",
                lambda: f"Mul({x}, {other})",
            )()
        )

    def follower(self, x):
        other = self.pick(*self.activations)
        return self.node(
            self.pick(
                lambda: f"Relu({x})",
                lambda: f"Clip({x}, {self.tensor(self.pick(-7.125, 1.5))}, {self.tensor(6.375)})",
                lambda: f"Add({other}, {x})",
                lambda: f"Add({x}, {self.weights(SIZE, 1)})",
                lambda: f"Add({self.node(f'Relu({x})')}, {x})",
                lambda: f"Add({x}, {self.node(f'GlobalAveragePool({other})')})",
                lambda: f"Transpose<perm={self.rng.permutation(4).tolist()}>({x})",
                lambda: f"MaxPool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>({x})",
                lambda: f"Gather<axis={self.rng.integers(4)}>({x}, {self.tensor(self.rng.integers(-4, 4, SIZE))})",
            )()
        )


@pytest.mark.parametrize("seed", range(40))
def test_fusion_changes_no_result(seed):
    model = RandomGraph(seed).model()
    model.check(*model.theirs(), peer=False)
