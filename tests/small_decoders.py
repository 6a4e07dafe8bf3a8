"""Small language models, laid out as the exporters do. Their weights are the same on every machine."""

import functools
import json
import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper
from small_models import Builder, codes, reals

SPECIAL_TOKENS = ("<start>", "<end>")
START, END, VOCABULARY, CONTEXT = 256, 257, 258, 400
"""The tokens below `START` are bytes."""
LAYERS, WIDTH, HIDDEN = 2, 96, 80
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
MICROSOFT = {"domain": "com.microsoft"}


class Design(NamedTuple):
    exporter: str
    bits: int = 32
    heads: int = 6
    groups: int = 2
    depth: int = 16
    block: int = 32
    accuracy_level: int = 4
    window: int = -1
    softcap: float = 0.0
    takes_positions: bool = True
    """Otherwise optimum's counts them from the length of its past."""


DESIGNS = {
    "genai-int4": Design("genai", 4),
    "genai-int8": Design("genai", 8, heads=3, groups=1, depth=64, block=64, window=37, softcap=5.0),
    "genai-int4-floats": Design("genai", 4, heads=2, depth=48, block=16, accuracy_level=0),
    "optimum-float": Design("optimum", depth=20),
    "optimum-float-no-positions": Design("optimum", heads=2, takes_positions=False),
    "optimum-dynamic": Design("optimum", 8),
}
PROMISED = [name for name in DESIGNS if name != "optimum-dynamic"]


def tokens(seed, count):
    return codes(f"tokens {seed}", np.uint8, count).tolist()


def write(folder, name):
    design = DESIGNS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model(name))
    ids, sizes = {"bos_token_id": START, "eos_token_id": END}, {"num_key_value_heads": design.groups}
    if design.exporter == "genai":
        decoder = sizes | {"filename": "model.onnx", "head_size": design.depth}
        config = {"genai_config.json": {"model": ids | {"context_length": CONTEXT, "decoder": decoder}}}
    else:
        config = {"config.json": ids | sizes | {"max_position_embeddings": CONTEXT, "head_dim": design.depth}}
    text = {"tokenizer.json": _tokenizer(), "tokenizer_config.json": {"eos_token": "<end>", "chat_template": TEMPLATE}}
    for file, entries in (config | text).items():
        (folder / file).write_text(json.dumps(entries))
    return folder


def _tokenizer():
    """Byte-level tokenizers spell the bytes that are not visible with the characters from 256 on."""
    hidden = [*range(33), *range(127, 161), 173]
    spellings = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "added_tokens": [flags | {"id": START + at, "content": text} for at, text in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "model": {"type": "BPE", "vocab": spellings, "merges": []},
    }


@functools.cache
def model(name):
    design = DESIGNS[name]
    g = (_Genai if design.exporter == "genai" else _Optimum)(design)
    g.output("logits", g.logits(), ["batch", "tokens", VOCABULARY])
    graph = helper.make_graph(g.nodes, name, g.inputs, g.outputs, g.constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


class _Decoder(Builder):
    def __init__(self, design):
        super().__init__(is_quantized=design.bits == 8)
        self.design, self.inputs, self.outputs = design, [], []
        self.ids = self.input("input_ids", TensorProto.INT64, ["batch", "tokens"])
        self.mask = self.input("attention_mask", TensorProto.INT64, ["batch", "total"])
        self.turns = [self.constant(reals(name, 1, CONTEXT, design.depth // 2)) for name in ("cosines", "sines")]

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def past(self, layer, kind):
        shape = ["batch", self.design.groups, "past", self.design.depth]
        return self.input(f"past_key_values.{layer}.{kind}", TensorProto.FLOAT, shape)

    def present(self, layer, kind, value):
        self.output(f"present.{layer}.{kind}", value, ["batch", self.design.groups, "total", self.design.depth])

    def gains(self):
        return 1 + reals(self.seed, 0.2, WIDTH)

    def feed_forward(self, x):
        gate = self.dense(x, WIDTH, HIDDEN)
        opened = self("Mul", self("Mul", gate, self("Sigmoid", gate)), self.dense(x, WIDTH, HIDDEN))
        return self.dense(opened, HIDDEN, WIDTH)


class _Genai(_Decoder):
    def weights(self, depth, columns):
        bits, block = self.design.bits, self.design.block
        blocks = math.ceil(depth / block)
        scales = (1 + reals(self.seed + "scales", 0.5, columns, blocks)) * np.float32(4 / 2**bits / math.sqrt(depth))
        return codes(self.seed, np.uint8, columns, blocks, block * bits // 8), scales

    def dense(self, x, depth, columns, weights=None):
        return self(
            "MatMulNBits", x, *(weights or self.weights(depth, columns)), K=depth, N=columns, bits=self.design.bits,
            block_size=self.design.block, accuracy_level=self.design.accuracy_level, **MICROSOFT,
        )  # fmt: skip

    def embedded(self):
        """With the output layer's weights, which are the same ones if its blocks are whole."""
        design = self.design
        if WIDTH % design.block:
            return self("Gather", reals("embeddings", 1, VOCABULARY, WIDTH), self.ids), None
        table, scales = map(self.constant, self.weights(WIDTH, VOCABULARY))
        rows = self("Reshape", table, np.int64([VOCABULARY, -1]))
        sizes = {"bits": design.bits, "block_size": design.block}
        return self("GatherBlockQuantized", rows, self.ids, scales, **sizes, **MICROSOFT), (table, scales)

    def added(self, x, branch):
        """The sum, normalized and not."""
        outputs = self("SkipSimplifiedLayerNormalization", x, branch, self.gains(), outputs=4, **MICROSOFT)
        self.nodes[-1].output[1:3] = ["", ""]
        return outputs[0], outputs[3]

    def logits(self):
        design = self.design
        last = self("Sub", self("ReduceSum", self.mask, np.int64([1]), keepdims=0), np.int64([1]))
        total = self("Gather", self("Shape", self.mask), np.int64(1))
        lengths = [self("Cast", each, to=TensorProto.INT32) for each in (last, total)]
        x, tied = self.embedded()
        normal = self("SimplifiedLayerNormalization", x, self.gains(), axis=-1, epsilon=1e-5)
        for layer in range(LAYERS):
            packed = self.dense(normal, WIDTH, (design.heads + 2 * design.groups) * design.depth)
            heads, keys, values = self(
                "GroupQueryAttention", packed, "", "", self.past(layer, "key"), self.past(layer, "value"), *lengths,
                *self.turns, outputs=3, num_heads=design.heads, kv_num_heads=design.groups, do_rotary=1,
                local_window_size=design.window, softcap=design.softcap, **MICROSOFT,
            )  # fmt: skip
            self.present(layer, "key", keys)
            self.present(layer, "value", values)
            normal, x = self.added(x, self.dense(heads, design.heads * design.depth, WIDTH))
            normal, x = self.added(x, self.feed_forward(normal))
        return self.dense(normal, WIDTH, VOCABULARY, tied)


class _Optimum(_Decoder):
    def normalized(self, x):
        squares = self("ReduceMean", self("Pow", x, np.float32(2)), np.int64([-1]))
        return self("Mul", self.gains(), self("Div", x, self("Sqrt", self("Add", squares, np.float32(1e-5)))))

    def size(self, x, axis):
        return self("Gather", self("Shape", x), np.int64(axis))

    def by_head(self, x, heads):
        projected = self.dense(x, WIDTH, heads * self.design.depth)
        return self("Transpose", self("Reshape", projected, np.int64([0, 0, heads, -1])), perm=[0, 2, 1, 3])

    def rotated(self, x, cosines, sines):
        half = self.design.depth // 2
        low, high = (self("Slice", x, *np.int64([[start], [start + half], [3]])) for start in (0, half))
        turned = self("Concat", self("Neg", high), low, axis=-1)
        return self("Add", self("Mul", x, cosines), self("Mul", turned, sines))

    def extended(self, layer, kind, past, new):
        """With a copy for each head of the queries."""
        whole, design = self("Concat", past, new, axis=-2), self.design
        self.present(layer, kind, whole)
        copies = np.int64([1, 1, design.heads // design.groups, 1, 1])
        repeated = self("Expand", self("Unsqueeze", whole, np.int64([2])), copies)
        return self("Reshape", repeated, np.int64([0, design.heads, -1, design.depth]))

    def logits(self):
        design, one = self.design, np.int64(1)
        pasts = [(self.past(layer, "key"), self.past(layer, "value")) for layer in range(LAYERS)]
        start = self.size(pasts[0][0], 2)
        own = self("Range", start, self("Add", start, self.size(self.ids, 1)), one)
        if design.takes_positions:
            positions = self.input("position_ids", TensorProto.INT64, ["batch", "tokens"])
        else:
            positions = self("Unsqueeze", own, np.int64([0]))
        halves = [self("Unsqueeze", self("Gather", table, positions), np.int64([1])) for table in self.turns]
        turns = [self("Concat", half, half, axis=-1) for half in halves]
        columns = self("Range", np.int64(0), self.size(self.mask, 1), one)
        is_real = self("Unsqueeze", self("Cast", self.mask, to=TensorProto.BOOL), np.int64([1, 2]))
        is_seen = self("And", is_real, self("LessOrEqual", columns, self("Unsqueeze", own, np.int64([1]))))
        bias = self("Where", is_seen, np.float32(0), np.finfo(np.float32).min)

        x = self("Gather", reals("embeddings", 1, VOCABULARY, WIDTH), self.ids)
        for layer, (past_keys, past_values) in enumerate(pasts):
            normal = self.normalized(x)
            queries = self.rotated(self.by_head(normal, design.heads), *turns)
            keys = self.extended(layer, "key", past_keys, self.rotated(self.by_head(normal, design.groups), *turns))
            values = self.extended(layer, "value", past_values, self.by_head(normal, design.groups))
            root = np.float32(1 / math.sqrt(math.sqrt(design.depth)))
            columns = self("Mul", self("Transpose", keys, perm=[0, 1, 3, 2]), root)
            scores = self("Add", self("MatMul", self("Mul", queries, root), columns), bias)
            heads = self("Transpose", self("MatMul", self("Softmax", scores, axis=-1), values), perm=[0, 2, 1, 3])
            joined = self("Reshape", heads, np.int64([0, 0, -1]))
            x = self("Add", x, self.dense(joined, design.heads * design.depth, WIDTH))
            x = self("Add", x, self.feed_forward(self.normalized(x)))
        return self.dense(self.normalized(x), WIDTH, VOCABULARY)
