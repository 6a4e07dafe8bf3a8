"""ONNX's own node tests. `python tests/onnx_models/test_node_cases.py` prints how many pass, and the rest by reason.

The *common* cases are those in the default domain, not `expanded`, whose inputs and outputs are tensors of
`COMMON_TYPES`. Each gives ONNX's recorded outputs, unless `EXCEPTIONS` says what it does instead. So does every other
case whose operators are all in the registry, and whose tensors all have one of `EXPANDED_TYPES`.
"""

import functools
import random
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from exact8 import InferenceSession, ModelError
from exact8.graph.model import Graph
from exact8.graph.registry import OPERATORS
from exact8.graph.value_types import ValueTypes
from exact8.onnx.opsets import NEWEST_OPSET
from exact8.onnx.reader import read_graph


def type_codes(names):
    return {getattr(TensorProto, name) for name in names.split()}


COMMON_TYPES = type_codes("BOOL FLOAT16 FLOAT DOUBLE INT8 UINT8 INT16 UINT16 INT32 INT64")
EXPANDED_TYPES = type_codes("BOOL FLOAT INT8 UINT8 INT32 UINT32 INT64 UINT64")
STANDARD = sorted({schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain})
WITHOUT_CASES = {"Multinomial", "Optional", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
CASES_WITH_INITIALIZERS = 4
LEAST_PASSES = 1200

needs_all_cases = pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="an older onnx has fewer")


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


def is_common(case):
    graph = case.model.graph
    return (
        "expanded" not in case.name
        and all(node.domain in ("", "ai.onnx") for node in graph.node)
        and COMMON_TYPES.issuperset(value.type.tensor_type.elem_type for value in [*graph.input, *graph.output])
    )


def is_in_registry(case):
    nodes = nodes_of(case.model.graph)
    is_listed = all(not node.domain and (node.op_type in OPERATORS or node.op_type == "Constant") for node in nodes)
    return is_listed and EXPANDED_TYPES.issuperset(types_of(case.model.graph))


@functools.cache
def cases_by_operator():
    """A function that ONNX has expanded into several nodes comes under its last one."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    found = {op: [] for op in STANDARD}
    for case in cases:
        is_read = all(entry.version <= NEWEST_OPSET for entry in case.model.opset_import)
        if is_read and (is_common(case) or is_in_registry(case)):
            found[case.model.graph.node[-1].op_type].append(case)
    return found


def all_cases():
    return [case for cases in cases_by_operator().values() for case in cases]


def as_recorded(case, model, feeds, outputs):
    for actual, expected in zip(InferenceSession(model).run(None, feeds), outputs, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def as_onnx_runtime(case, model, feeds, outputs):
    as_recorded(case, model, feeds, onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds))


def as_inverse_transform_in_float64(case, model, feeds, outputs):
    x = as_array(case.data_sets[0][0][0]).astype(np.float64)
    signal = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    as_recorded(case, model, feeds, [np.stack([signal.real, signal.imag], -1).astype(np.float32)])


def is_refused(case, model, feeds, outputs):
    with pytest.raises(ModelError, match="not supported"):
        InferenceSession(model)


def is_a_draw_of_bits(case, model, feeds, outputs):
    (actual,), (expected,) = InferenceSession(model).run(None, feeds), outputs
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.isin(actual, (0, 1)).all()


def drops_and_scales(case, model, feeds, outputs):
    x, ratio, _ = map(as_array, case.data_sets[0][0])
    results = InferenceSession(model).run(None, feeds)
    assert [(each.dtype, each.shape) for each in results] == [(each.dtype, each.shape) for each in outputs]
    is_kept = results[1] if len(results) > 1 else results[0] != 0
    assert 0 < is_kept.sum() < x.size
    np.testing.assert_allclose(results[0], x * is_kept / (1 - ratio), case.rtol)


class Outcome(NamedTuple):
    reason: str
    check: Callable


RANDOM = "The recorded output is one draw of NumPy's generator"
EXCEPTIONS = {
    "image_decoder_.*": Outcome("ImageDecoder: images are decoded outside the model", is_refused),
    "dequantize_?packed_.*": Outcome("DequantizePacked: its packed formats are not read", is_refused),
    "bernoulli.*": Outcome(RANDOM, is_a_draw_of_bits),
    "training_dropout(_default)?(_mask)?": Outcome(RANDOM, drops_and_scales),
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": Outcome(
        "ONNX's code counts the last window's overhang as padding, and ONNX Runtime does not", as_onnx_runtime
    ),
    "dft_inverse(_opset19)?": Outcome(
        "The recorded output has a rounding error of 2e-7 where the result is 0", as_inverse_transform_in_float64
    ),
    "logsoftmax_small_log_probability_float32.*_expanded(_ver18)?": Outcome(
        "A float32 ReduceSum rounds 1 + 3e-8 to 1, so the expansion cannot be as accurate as recorded", as_onnx_runtime
    ),
}
"""By a pattern for the case's name."""


def exception_for(case):
    return next((each for names, each in EXCEPTIONS.items() if re.fullmatch(f"test_{names}", case.name)), None)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def failure(case, run_time_inputs=None):
    """What is wrong, if anything."""
    check = exception.check if (exception := exception_for(case)) else as_recorded
    for inputs, outputs in case.data_sets:
        model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), list(map(as_array, inputs))
        named = list(zip([port.name for port in model.graph.input], inputs, strict=True))
        if run_time_inputs is not None:
            model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in named[run_time_inputs:])
            del model.graph.input[run_time_inputs:]
        try:
            check(case, model, dict(named[:run_time_inputs]), list(map(as_array, outputs)))
        except (AssertionError, ModelError, pytest.fail.Exception) as error:
            return f"{case.name}: {error}"
    return None


def check_all(cases, run_time_inputs=None):
    failures = [found for case in cases if (found := failure(case, run_time_inputs))]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("op", STANDARD)
def test_with_run_time_inputs(op):
    assert cases_by_operator()[op] or op not in OPERATORS or op in WITHOUT_CASES, "ONNX has no case for it"
    check_all(cases_by_operator()[op])


@pytest.mark.parametrize("op", STANDARD)
def test_with_initializers(op):
    """As in real models, where all inputs but the first are constants."""
    cases = cases_by_operator()[op]
    check_all(random.Random(op).sample(cases, min(len(cases), CASES_WITH_INITIALIZERS)), run_time_inputs=1)


@needs_all_cases
def test_enough_cases_must_give_the_recorded_outputs():
    assert sum(is_common(case) and not exception_for(case) for case in all_cases()) >= LEAST_PASSES


@needs_all_cases
def test_every_exception_has_a_case():
    names = [case.name for case in all_cases()]
    assert [each for each in EXCEPTIONS if not any(re.fullmatch(f"test_{each}", name) for name in names)] == []


def test_reader_infers_the_recorded_types():
    """It builds function bodies for the types that it infers."""
    wrong = []
    for case in all_cases():
        if not exception_for(case):
            graph, types = read_graph(case.model), ValueTypes([])
            declared, graph.outputs = graph.outputs, []
            infer(graph, types)
            wrong += [case.name for port in declared if types[port.name].dtype != port.dtype]
    assert wrong == []


def infer(graph, types, owner=None):
    types.add_graph(graph, owner)
    for node in graph.nodes:
        for body in (value for value in node.attributes.values() if isinstance(value, Graph)):
            infer(body, types, node)
        types.add_node(node)


def report():
    common, rest = list(filter(is_common, all_cases())), defaultdict(Counter)
    for case in common:
        exception = exception_for(case)
        if reason := failure(case) or (exception and exception.reason):
            rest[reason][case.model.graph.node[-1].op_type] += 1
    passes = len(common) - sum(counts.total() for counts in rest.values())
    print(f"{passes:,} of the {len(common):,} cases of onnx {onnx.__version__} give the recorded outputs.\n")
    print("| Cases | Operators | Reason |\n|---|---|---|")
    for reason, counts in rest.items():
        print(f"| {counts.total()} | {', '.join(f'`{op}`' for op in counts)} | {' '.join(reason.split())[:200]} |")


if __name__ == "__main__":
    report()
