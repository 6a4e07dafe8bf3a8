"""ONNX Runtime and OpenVINO, as the benchmarks run them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def onnxruntime_session(model: bytes | Path, threads: int, *, exact: bool = False) -> onnxruntime.InferenceSession:
    """In its default mode it saturates on CPUs without VNNI. `exact` selects its slower mode that does not."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def int8_peers(model: bytes | Path, feeds: Mapping[str, np.ndarray], threads: int) -> dict[str, Callable[[], object]]:
    """Each peer's run on these feeds. OpenVINO is compiled for their exact shapes, where it is fastest."""
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(network, "CPU", options).create_infer_request()
    return {
        "default": functools.partial(onnxruntime_session(model, threads).run, None, feeds),
        "exact": functools.partial(onnxruntime_session(model, threads, exact=True).run, None, feeds),
        "openvino": functools.partial(request.infer, feeds, share_inputs=True, share_outputs=True),
    }


def small_model(
    nodes: Sequence[onnx.NodeProto], feeds: Mapping[str, np.ndarray], constants: Mapping[str, object]
) -> bytes:
    """A model whose outputs are those of its last node."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "benchmark", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
