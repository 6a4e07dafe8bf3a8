"""ONNX's own node tests, for every operator in the registry.

A case runs if all its operators are listed, all its tensors have a listed type, and its opset is one that we read.
A Dropout that drops elements is random, so its recorded result binds nobody: it must be refused.
ONNX tests Einsum only in float64, so an operator with no other case runs those.
`expects_what_is_not_specified` describes the two kinds of case whose expected result comes from ONNX Runtime.
"""

import functools
import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from exact8 import InferenceSession, ModelError
from exact8.graph.registry import OPERATORS
from exact8.onnx.opsets import NEWEST_OPSET

TYPES = {
    getattr(TensorProto, name) for name in ("FLOAT", "BOOL", "INT8", "UINT8", "INT32", "UINT32", "INT64", "UINT64")
}
NOT_IN_ONNX = {"SimplifiedLayerNormalization"}  # Despite its domain, ONNX Runtime defines it.
STANDARD = sorted(op for op in [*OPERATORS, "Constant"] if "." not in op and op not in NOT_IN_ONNX)
CASES_WITH_INITIALIZERS = 4


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def types_of(graph):
    yield from (value.type.tensor_type.elem_type for value in [*graph.input, *graph.output])
    yield from (tensor.data_type for tensor in graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t.data_type
        elif attribute.name == "to":
            yield attribute.i
        yield from types_of(attribute.g)


def is_in_scope(model, types):
    return (
        all(not node.domain and node.op_type in STANDARD for node in nodes_of(model.graph))
        and types.issuperset(types_of(model.graph))
        and all(entry.version <= NEWEST_OPSET for entry in model.opset_import)
    )


@functools.cache
def cases_by_operator():
    """A function that ONNX has expanded into several nodes comes under its last one."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    found = {op: [] for op in STANDARD}
    for types in (TYPES, TYPES | {TensorProto.DOUBLE}):
        lacking = {op for op in found if not found[op]}
        for case in cases:
            if (op := case.model.graph.node[-1].op_type) in lacking and is_in_scope(case.model, types):
                found[op].append(case)
    return found


def expects_what_is_not_specified(case):
    node = case.model.graph.node[-1]
    flags = {attribute.name for attribute in node.attribute if attribute.i}
    # ONNX's code counts the last window's overhang as padding, although the node has no pads.
    counts_overhang = {"ceil_mode", "count_include_pad"} <= flags and not any(a.name == "pads" for a in node.attribute)
    # LogSoftmax's own accuracy, asked of its expansion, in which a float32 ReduceSum has rounded 1 + 3e-8 to 1.
    outdoes_float32 = case.atol == 0 and [each.op_type for each in case.model.graph.node[-3:]] == [
        "ReduceSum",
        "Log",
        "Sub",
    ]
    return counts_overhang or outdoes_float32


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case, run_time_inputs=None):
    for inputs, outputs in case.data_sets:
        model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), list(map(as_array, inputs))
        named = list(zip([port.name for port in model.graph.input], inputs, strict=True))
        if run_time_inputs is not None:
            model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in named[run_time_inputs:])
            del model.graph.input[run_time_inputs:]
        feeds = dict(named[:run_time_inputs])
        if model.graph.node[0].op_type == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]:
            with pytest.raises(ModelError, match="training mode"):
                InferenceSession(model).run(None, feeds)
            continue
        if expects_what_is_not_specified(case):
            outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        for actual, expected in zip(InferenceSession(model).run(None, feeds), map(as_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(actual, expected)


def check_all(cases, run_time_inputs=None):
    failures = []
    for case in cases:
        try:
            check(case, run_time_inputs)
        except (AssertionError, ModelError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("op", STANDARD)
def test_with_run_time_inputs(op):
    assert cases_by_operator()[op], "ONNX has no case for it"
    check_all(cases_by_operator()[op])


@pytest.mark.parametrize("op", STANDARD)
def test_with_initializers(op):
    """As in real models, where all inputs but the first are constants."""
    cases = cases_by_operator()[op]
    check_all(random.Random(op).sample(cases, min(len(cases), CASES_WITH_INITIALIZERS)), run_time_inputs=1)
