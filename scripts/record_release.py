"""Records what a release promises: its interface, its pickles and its files, with the results that they gave.

    PYTHONPATH=CHECKOUT/src python scripts/record_release.py tests/releases/VERSION

tests/test_releases.py holds today's code to every such folder. A folder is never recorded again.
"""

import contextlib
import copy
import dataclasses
import enum
import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
import onnx
import typer

import exact8
from exact8 import Quantization, TensorInfo, tf
from exact8.cli import app

NOT_MADE_BY_USERS = ("Layer", "tf.Operation", "tf.Output", "tf.Session")
GRAPHDEF = b"""
node { name: "unused" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "x" op: "Neg" input: "unused" attr { key: "T" value { type: DT_FLOAT } } }
node { name: "y" op: "Tanh" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
node { name: "z" op: "Relu" input: "y" attr { key: "T" value { type: DT_FLOAT } } }
"""


def codes(*shape, dtype=np.uint8):
    """Not random, since NumPy may change its generators."""
    return (np.arange(np.prod(shape)) * 89 % 256).astype(np.uint8).view(dtype).reshape(shape)


def reals(*shape):
    return codes(*shape, dtype=np.int8).astype(np.float32) / np.float32(64)


FEED = {"x": reals(2, 2, 4, 4)}
OPERANDS = {
    "Add": (codes(3, 4), codes(4)),
    "Conv2D": (codes(1, 5, 5, 2), codes(3, 3, 2, 4, dtype=np.int8), reals(4)),
    "Dequantize": (codes(3, 4),),
    "HybridFullyConnected": (reals(3, 8), codes(4, 8, dtype=np.int8), reals(4)),
    "MatMul": (codes(3, 8), codes(4, 8, dtype=np.int8), reals(4)),
    "Multiply": (codes(3, 4), codes(4)),
    "Quantize": (reals(3, 4),),
    "QuantizeSymmetric": (reals(3, 4),),
    "Requantize": (codes(3, 4),),
}


def float_model():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17], producer_name: "exact8", metadata_props: ["labels": "a,b"]>
        main (float[batch, 2, 4, 4] x) => (float[batch, 16] y, float[batch, 16] features)
        { sums = Conv(x, filters)  active = Relu(sums)  features = Flatten(active)  y = MatMul(features, weights) }""")
    arrays = {"filters": reals(4, 2, 3, 3), "weights": reals(16, 16)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def session_objects():
    result = exact8.quantize_model(float_model(), "quantized.onnx", [FEED], min_sqnr=10)
    onnx.save(onnx.load("quantized.onnx"), "split.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    options = exact8.SessionOptions(intra_op_num_threads=2, execution_mode=exact8.ExecutionMode.ORT_PARALLEL, logid="a")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = exact8.InferenceSession("quantized.onnx")
    return {
        "InferenceSession": session,
        "InferenceSession-external": exact8.InferenceSession("split.onnx"),
        "InferenceSession-mapped": exact8.InferenceSession("split.onnx", memory_map=True),
        "InferenceSession-options": exact8.InferenceSession(float_model(), options, threads=1),
        "InferenceSession-graphdef": exact8.InferenceSession(GRAPHDEF, inputs=["x"], outputs=["y"]),
        "SessionOptions": options,
        "RunOptions": exact8.RunOptions(terminate=True, logid="b"),
        "ExecutionMode": exact8.ExecutionMode.ORT_PARALLEL,
        "GraphOptimizationLevel": exact8.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        "NodeArg": session.get_inputs()[0],
        "ModelMetadata": session.get_modelmeta(),
        "StepReport": session.explain(FEED)[0],
        "ModelError": exact8.ModelError("the model is empty"),
        "QuantizationResult": result,
    }


def operator_objects():
    one, each = Quantization(0.5, 3), Quantization(np.float32([0.01, 0.02, 0.03, 0.04]))
    out = Quantization(16.0, 100)
    objects = [
        exact8.Add(a_quant=one, b_quant=each, out_quant=one, relu=True),
        exact8.Conv2D(x_quant=one, weight_quant=each, out_quant=out, strides=2, padding="SAME", clamp=(None, 900)),
        exact8.Dequantize(x_quant=each, out_dtype=np.float16),
        exact8.HybridFullyConnected(weight_scale=each.scale, relu=True),
        exact8.MatMul(a_quant=one, b_quant=each, out_quant=out, transpose_b=True, rounding="half_away"),
        exact8.Multiply(a_quant=one, b_quant=each, out_dtype="float32"),
        exact8.Quantize(out_quant=each, out_dtype=np.int8),
        exact8.QuantizeSymmetric(),
        exact8.Requantize(x_quant=each, out_quant=one),
        Quantization([0.5, 0.25], np.uint8([1, 2]), axis=0),
        TensorInfo((2, 3), np.uint8),
        exact8.MatMul().validate(codes(2, 3), codes(4, 2)),
    ]
    return {type(each).__name__: each for each in objects}


def tf_objects():
    scope, a, b = tf.Scope(), codes(2, 4), codes(4, 3)
    x = scope.placeholder("quint8", [None, 4], "x")
    sums = scope.add(tf.QuantizedMatMul, x, b, -1, 2, -1, 1, control_inputs=[scope.add(tf.QuantizedRelu, x, -1, 2)])
    results = [
        tf.QuantizedMatMul(a, b, -1, 2, -1, 1),
        tf.QuantizedMaxPool(codes(1, 2, 2, 1), 0, 1, [1, 2, 2, 1], [1, 1, 1, 1], "VALID"),
        tf.QuantizedMul(a, a, 0, 1, 0, 1),
        tf.QuantizedBiasAdd(a, a[0], 0, 1, 0, 1, "qint32"),
        tf.QuantizedRelu(a, -1, 1),
        tf.QuantizeV2(reals(4), -2, 2, "quint8"),
        tf.RequantizationRange(np.int32([-5, 70000]), -1, 1),
    ]
    return {f"tf.{type(each).__name__}": each for each in results} | {
        "tf.Session": scope.compile([scope.add(tf.Requantize, *sums, -4, 4, "quint8")], threads=2),
        "tf.Scope": tf.Scope().sub_scope("layer"),  # One with operations does not pickle.
    }


def objects():
    """One of everything that pickles. Their files are written to the current folder."""
    named = [exact8.InferenceSession, exact8.MatMul, exact8.matmul, exact8.get_device, tf.QuantizeV2]
    return session_objects() | operator_objects() | tf_objects() | {"names": [*named, exact8.quantize_model]}


def behaviour(thing):
    """What it holds, and what it computes."""
    kind = type(thing).__name__
    if kind == "InferenceSession":
        described = [thing.get_inputs(), thing.get_outputs(), thing.get_session_options(), thing.get_modelmeta()]
        return [thing.run(None, FEED), described]
    if kind == "Session":
        return [thing.run(None, {"x": codes(5, 4)}), thing.get_inputs(), thing.get_outputs()]
    if kind == "Scope":
        return copy.deepcopy(thing).constant(1.0).name
    if kind == "SessionOptions":
        return [thing, thing.get_session_config_entry("session.intra_op.allow_spinning")]
    if kind in OPERANDS:
        operands = OPERANDS[kind]
        return [thing, thing.configure(*operands).run(*operands[: 2 if kind in ("Add", "Multiply") else 1])]
    return thing


def flattened(path, value):
    """Each array in it under its own name. Any other leaf becomes its text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        parts = {name: getattr(value, name) for name in names}
    elif isinstance(value, list | tuple):
        parts = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, np.ndarray | np.generic):
        return {path: np.asarray(value)}
    elif isinstance(value, PurePath):
        return {path: np.array(value.as_posix())}
    else:
        return {path: np.array(getattr(value, "__name__", None) or repr(value))}
    found = {path: np.array(f"{type(value).__name__}{len(value) if isinstance(value, list | tuple) else ''}")}
    for name, part in parts.items():
        found |= flattened(f"{path}.{name}", part)
    return found


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def python_interface():
    """Each name, with its parameters if it is called and its value if it is in an enumeration."""
    found = {}
    for prefix, package in (("", exact8), ("tf.", tf)):
        for name in package.__all__:
            thing, name = getattr(package, name), prefix + name
            is_called = inspect.isfunction(thing) or inspect.isfunction(thing.__init__)
            if isinstance(thing, enum.EnumType):
                found |= {f"{name}.{member.name}": member.value for member in thing}
                continue
            found[name] = parameters(thing) if is_called and name not in NOT_MADE_BY_USERS else None
            for member, value in inspect.getmembers(thing) if isinstance(thing, type) else ():
                if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                    found[f"{name}.{member}"] = None if isinstance(value, property) else parameters(value)
    scope = tf.Scope()
    instances = {"Layer": exact8.QuantizeSymmetric().configure(reals(4)), "tf.Output": scope.constant(1.0)}
    for name, instance in (instances | {"tf.Operation": instances["tf.Output"].operation}).items():
        found |= {f"{name}.{member}": None for member in vars(instance) if not member.startswith("_")}
    return found


def command_line():
    """Each command, flag and argument, the last by position."""
    root, found = typer.main.get_command(app), {}
    for name, command in {"exact8": root, **root.commands}.items():
        found[name] = None
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            flags = [f"#{arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
            count = "none" if getattr(each, "is_flag", False) else "many" if each.multiple or each.nargs != 1 else "one"
            default = "required" if each.required else repr(each.default)
            found |= {f"{name} {flag}": f"takes {count}, {default}" for flag in flags}
    return found


def interface(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    source = "".join(path.read_text(encoding="utf-8") for path in (checkout / "src").rglob("*.py"))
    return {
        "python": python_interface(),
        "command line": command_line(),
        "scripts": dict.fromkeys(project["scripts"]),
        "extras": dict.fromkeys(project["optional-dependencies"]),
        "variables": dict.fromkeys(sorted(re.findall(r'"(EXACT8_\w+)"', source))),
    }


def run_command(model, output):
    np.save("x.npy", FEED["x"])
    subprocess.run([sys.executable, "-m", "exact8", "run", model, "x.npy", "-o", output], check=True, timeout=120)


class PortablePickler(pickle.Pickler):
    def reducer_override(self, value):
        """Paths say nothing of this machine, and load on any system."""
        if isinstance(value, Path):
            return PurePosixPath, ("models" if value.is_absolute() else value.as_posix(),)
        return NotImplemented


def record(folder):
    (folder / "pickles").mkdir(parents=True)
    results = {}
    for name, thing in objects().items():
        with (folder / "pickles" / f"{name}.pickle").open("wb") as file:
            PortablePickler(file).dump(thing)
        results |= flattened(name, behaviour(thing))
    np.savez_compressed(folder / "results.npz", **results)
    shutil.copy("quantized.onnx", folder)
    run_command("quantized.onnx", folder / "outputs.npz")
    with (folder / "interface.jsonl").open("w", encoding="utf-8") as file:
        for part, entries in interface(Path(exact8.__file__).parents[2]).items():
            file.writelines(json.dumps([part, *entry]) + "\n" for entry in entries.items())


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(destination)
