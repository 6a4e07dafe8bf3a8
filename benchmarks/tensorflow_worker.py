"""Runs TensorFlow for `tensorflow_peer.py`, in an interpreter that needs nothing of exact8."""

import functools

import numpy as np
import tensorflow as tf
from remote import serve
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from timing import time_calls

QUANTIZED = {np.dtype(np.uint8): tf.quint8, np.dtype(np.int8): tf.qint8}


class Worker:
    def version(self):
        return tf.__version__

    def build(self, calls):
        """The serialized graph of these calls to `tf.raw_ops`."""
        self.graph = tf.Graph()
        with self.graph.as_default():
            for op, name, arguments in calls:
                getattr(tf.raw_ops, op)(name=name, **{key: self._operand(value) for key, value in arguments.items()})
        return self.graph.as_graph_def().SerializeToString()

    def _operand(self, value):
        if isinstance(value, str) and ":" in value:
            return self.graph.get_tensor_by_name(value)
        if isinstance(value, np.ndarray):
            return tf.constant(value, QUANTIZED.get(value.dtype))
        return value

    def run(self, feeds, output):
        """On the caller's thread alone, by the route that has the least overhead."""
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1)
        self.session = tf.compat.v1.Session(graph=self.graph, config=config)
        function = self.session._make_callable_from_options(CallableOptions(feed=list(feeds), fetch=[output]))
        arrays = [array.view(self.graph.get_tensor_by_name(name).dtype.as_numpy_dtype) for name, array in feeds.items()]
        self.call = functools.partial(function, *arrays)
        (result,) = self.call()
        return result.view(result.dtype[0]) if result.dtype.names else result

    def time(self, count):
        return time_calls(self.call, count)


if __name__ == "__main__":
    serve(Worker())
