"""Writes small .tflite files, through the schema's binding that the product reads them with."""

import flatbuffers
import numpy as np
import tflite

_OPTIONS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "AVERAGE_POOL_2D": "Pool2D", "MAX_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul", "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM", "SPLIT_V": "SplitV",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
}  # fmt: skip


def _camel(name):
    return "".join(word.capitalize() for word in name.split("_"))


class File:
    """Tensors are numbers, as in the file."""

    def __init__(self):
        self.tensors, self.operators, self.inputs, self.signatures = [], [], [], {}

    def tensor(self, dtype, shape=(), scale=None, zero_point=0, *, axis=0, value=None, **fields):
        quantization = None if scale is None else (np.ravel(scale), np.resize(zero_point, np.size(scale)), axis)
        self.tensors.append({"dtype": dtype, "shape": shape, "quantization": quantization, "value": value} | fields)
        return len(self.tensors) - 1

    def input(self, *description, **fields):
        self.inputs.append(self.tensor(*description, **fields))
        return self.inputs[-1]

    def constant(self, value, *description, **fields):
        value = value if isinstance(value, np.ndarray | np.generic) else np.array(value, np.int32)
        return self.tensor(value.dtype, value.shape, *description, value=value, **fields)

    def op(self, code, inputs, outputs, *, intermediates=(), custom=None, **options):
        """An array or a list among the inputs becomes a constant."""
        inputs = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        self.operators.append((code, inputs, np.ravel(outputs), intermediates, custom, options))
        return outputs

    def content(self, outputs=None, *, appends_buffers=False):
        values = [each["value"].tobytes() for each in self.tensors if each["value"] is not None]
        outputs = self.operators[-1][2] if outputs is None else outputs
        if not appends_buffers:
            return self._flatbuffer(outputs, [{"data": np.frombuffer(value, np.uint8)} for value in values])
        padded, start = [value + bytes(-len(value) % 16) for value in values], 1 << 14
        offsets = start + np.cumsum([0, *map(len, padded)])
        places = [{"offset": int(offset), "size": len(value)} for offset, value in zip(offsets, values, strict=False)]
        return self._flatbuffer(outputs, places).ljust(start, b"\0") + b"".join(padded)

    def _flatbuffer(self, outputs, buffers):
        builder = flatbuffers.Builder()

        def stored(value):
            if isinstance(value, str):
                return builder.CreateString(value)
            if isinstance(value, np.ndarray):
                builder.Prep(16, value.nbytes)
                return builder.CreateNumpyVector(value)
            if isinstance(value, list):
                builder.StartVector(4, len(value), 4)
                for table in reversed(value):
                    builder.PrependUOffsetTRelative(table)
                return builder.EndVector()
            return value

        def table(kind, /, **fields):
            values = {name: stored(value) for name, value in fields.items() if value is not None}
            getattr(tflite, f"{kind}Start")(builder)
            for name, value in values.items():
                getattr(tflite, f"{kind}Add{_camel(name)}")(builder, value)
            return getattr(tflite, f"{kind}End")(builder)

        def integers(values):
            return np.array(values, np.int32).ravel()

        def tensor(index, dtype, shape, quantization, value, signature=None, **fields):
            if quantization:
                scales, zero_points, axis = quantization
                arrays = {"scale": scales.astype(np.float32), "zero_point": zero_points.astype(np.int64)}
                quantization = table("QuantizationParameters", **arrays, quantized_dimension=axis)
            kind = getattr(tflite.TensorType, (dtype if isinstance(dtype, str) else np.dtype(dtype).name).upper())
            buffer = 0 if value is None else sum(each["value"] is not None for each in self.tensors[: index + 1])
            fields = {"name": f"t{index}", "shape_signature": signature and integers(signature)} | fields
            return table("Tensor", shape=integers(shape), type=kind, buffer=buffer, quantization=quantization, **fields)

        def operator(index, code, inputs, results, intermediates, custom, options):
            kind, fields = f"{_OPTIONS.get(code, _camel(code))}Options", {}
            if options:
                vectors = {name: integers(value) for name, value in options.items() if isinstance(value, list)}
                fields = {"builtin_options": table(kind, **options | vectors)}
                fields["builtin_options_type"] = getattr(tflite.BuiltinOptions, kind)
            ends = {"inputs": integers(inputs), "outputs": integers(results), "intermediates": integers(intermediates)}
            custom = custom and np.frombuffer(custom, np.uint8)
            return table("Operator", opcode_index=index, custom_options=custom, **ends, **fields)

        def operator_code(code):
            number = getattr(tflite.BuiltinOperator, code, tflite.BuiltinOperator.CUSTOM)
            name = code if number == tflite.BuiltinOperator.CUSTOM else None
            return table(
                "OperatorCode",
                deprecated_builtin_code=min(number, 127),
                builtin_code=number,
                custom_code=name,
                version=1 + (code == "BROADCAST_TO"),
            )

        def signature(key, *sides):
            maps = [[table("TensorMap", name=name, tensor_index=at) for name, at in side.items()] for side in sides]
            return table("SignatureDef", signature_key=key, inputs=maps[0], outputs=maps[1])

        subgraph = table(
            "SubGraph", tensors=[tensor(index, **each) for index, each in enumerate(self.tensors)],
            inputs=integers(self.inputs), outputs=integers(outputs),
            operators=[operator(index, *each) for index, each in enumerate(self.operators)],
        )  # fmt: skip
        model = table(
            "Model", version=3, operator_codes=[operator_code(each[0]) for each in self.operators],
            subgraphs=[subgraph],
            buffers=[table("Buffer", **each) for each in ({}, *buffers)],
            signature_defs=[signature(key, *sides) for key, sides in self.signatures.items()],
        )  # fmt: skip
        builder.Finish(model, b"TFL3")
        return bytes(builder.Output())


def classifier(numbers, batch=1):
    """A small int8 network on uint8 images, with an open batch. `numbers(shape)` gives random bytes."""
    file = File()

    def codes(shape, scale=0.05, zero_point=-128):
        return file.tensor(np.int8, (batch, *shape), scale, zero_point, signature=(-1, *shape))

    def layer(code, x, shape, output, axis=0, **options):
        scales = (1 + numbers((shape[axis],)) / 256) / (2 * 128 * np.sqrt(np.prod(shape) / shape[axis]))
        weights = file.constant(np.maximum(numbers(shape).view(np.int8), -127), scales, axis=axis)
        bias = (numbers((shape[axis],)).astype(np.int32) - 128) * 16
        bias = file.constant(bias, scales * file.tensors[x]["quantization"][0])
        return file.op(code, [x, weights, bias], output, **options)

    window = {"stride_w": 1, "stride_h": 1}
    image = file.input(np.uint8, (batch, 12, 12, 3), 1 / 64, 128, signature=(-1, 12, 12, 3), name="image")
    x = file.op("QUANTIZE", [image], codes((12, 12, 3), 1 / 64, 0))
    x = layer(
        "CONV_2D", x, (24, 3, 3, 3), codes((6, 6, 24), 0.005), stride_w=2, stride_h=2, fused_activation_function=1
    )
    y = layer("DEPTHWISE_CONV_2D", x, (1, 3, 3, 24), codes((6, 6, 24), 0.004, 3), 3, depth_multiplier=1, **window)
    y = file.op("LOGISTIC", [y], codes((6, 6, 24), 1 / 256))
    y = layer("CONV_2D", y, (24, 1, 1, 24), codes((6, 6, 24), 0.006, -7), **window)
    x = file.op("ADD", [x, y], codes((6, 6, 24), 0.008, -50), fused_activation_function=0)
    x = file.op("MEAN", [x, [1, 2]], codes((24,), 0.005, -20), keep_dims=False)
    logits = layer("FULLY_CONNECTED", x, (10, 24), codes((10,), 0.005, 0), fused_activation_function=0)
    scores = file.op("SOFTMAX", [logits], codes((10,), 1 / 256), beta=4.0)
    file.signatures["classify"] = {"pixels": image}, {"scores": scores, "logits": logits}
    return file, [scores, logits]


def seeded_classifier():
    random = np.random.default_rng(0)
    return classifier(lambda shape: random.integers(256, size=shape, dtype=np.uint8))
