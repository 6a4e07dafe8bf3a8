"""Damaged nodes of the operators that the reader replaces, read in a subprocess: none may crash ONNX's C++.

`python tests/onnx_models/test_fuzz_functions.py START STOP` tries any range of seeds.
"""

import faulthandler
import random
import subprocess
import sys

from onnx import TensorProto, defs, helper
from test_fuzz import FLOATS, HANG_SECONDS, INTEGERS

from exact8 import ModelError
from exact8.graph.registry import OPERATORS
from exact8.onnx.function_bodies import has_body
from exact8.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET
from exact8.onnx.reader import read_graph
from exact8.onnx.sequences import SEQUENCE_OPERATORS
from exact8.onnx.upgrades import UPGRADES

SEEDS = 4000
WORDS = ["", "none", "mean", "tanh", "silu", "linear", "gated", "delta", "gated_delta", '" >(']
SCHEMAS = sorted(
    (
        each
        for each in defs.get_all_schemas_with_history()
        if each.name in (*UPGRADES, *SEQUENCE_OPERATORS) or (has_body(each) and each.name not in OPERATORS)
        if not each.domain and each.since_version <= NEWEST_OPSET
    ),
    key=lambda each: (each.name, each.since_version),
)


def attribute(rng, kind):
    numbers = rng.choices(INTEGERS, k=rng.randint(1, 3))
    values = {"INT": numbers[0], "INTS": numbers, "FLOAT": rng.choice(FLOATS), "STRING": rng.choice(WORDS)}
    return values.get(kind, [2.0]) if rng.random() < 0.97 else rng.choice(list(values.values()))


def source(rng, schema, position, rank):
    """An input of the graph, and the nodes that hide from the reader its shape, or its type too."""
    allowed = sorted(schema.inputs[min(position, len(schema.inputs) - 1)].types) if schema.inputs else []
    names = [name[7:-1].upper() for name in allowed if name in ("tensor(float)", "tensor(int64)", "tensor(uint8)")]
    code = getattr(TensorProto, names[0] if names and rng.random() < 0.9 else rng.choice(["UINT32", "DOUBLE", "BOOL"]))
    shape = [rng.choice([0, 1, 2, 2, 4, 2**20, None, "n"]) for _ in range(rng.choice([rank, rank, rng.randrange(5)]))]
    port, hidden = f"given{position}", f"hidden{position}"
    node = rng.choice([("Identity", [port])] * 6 + [("Reshape", [port, port]), ("Unknown", [])])
    return helper.make_tensor_value_info(port, code, shape), helper.make_node(*node, [hidden])


def case(seed):
    rng = random.Random(seed)
    schema, rank = rng.choice(SCHEMAS), rng.randrange(5)

    def count(least, most):
        return rng.randint(least, min(most, 6)) if rng.random() < 0.9 else rng.randrange(8)

    sources = [source(rng, schema, at, rank) for at in range(count(schema.min_input, schema.max_input))]
    inputs = [node.output[0] if rng.random() < 0.9 else "" for _, node in sources]
    outputs = [f"y{at}" if rng.random() < 0.9 else "" for at in range(count(schema.min_output, schema.max_output))]
    chosen = [item for item in sorted(schema.attributes.items()) if rng.random() < 0.45 + item[1].required / 2]
    node = helper.make_node(schema.name, inputs, outputs, **{n: attribute(rng, each.type.name) for n, each in chosen})
    nodes, ports = [*(each for _, each in sources), node], [port for port, _ in sources]
    graph = helper.make_graph(nodes, "main", ports, [helper.make_empty_tensor_value_info("y0")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", max(schema.since_version, OLDEST_OPSET))])


def try_seeds(start, stop):
    """Prints each seed before it is tried, so that a crash names it."""
    for seed in range(start, stop):
        print(seed, end=" ", flush=True)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            read_graph(case(seed))
            print("read")
        except ModelError:
            print("refused")


def test_each_is_read_or_refused():
    result = subprocess.run([sys.executable, __file__, "0", str(SEEDS)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-40:] + result.stderr[-2000:]
    assert min(result.stdout.count("read"), result.stdout.count("refused")) > SEEDS / 20


if __name__ == "__main__":
    try_seeds(*map(int, sys.argv[1:]))
