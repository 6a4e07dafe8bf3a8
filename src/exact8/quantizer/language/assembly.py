"""The decoder's graph and its genai_config.json, in the form that onnxruntime-genai's own builder gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from exact8.generation.settings import Settings
from exact8.graph.model import Graph, Node, Port
from exact8.graph.tracing.tensor import FLOAT32, INT64
from exact8.numerics import Array

from .architecture import (
    DOWN,
    EMBEDDING,
    FIRST_NORM,
    GATE,
    HEAD,
    KEY,
    KEY_NORM,
    LAST_NORM,
    MIX,
    QUERY,
    QUERY_NORM,
    SECOND_NORM,
    UP,
    VALUE,
    Architecture,
    in_layer,
)
from .blocks import BLOCK, Blocks, in_pairs

MODEL_FILE, GENAI_CONFIG = "model.onnx", "genai_config.json"
_OPSET, _MICROSOFT = 21, "com.microsoft."
_INTEGER_SUMS = 4
_PAST, _PRESENT = "past_key_values.%d.", "present.%d."


def constants_of(name: str, weights: Blocks | Array) -> dict[str, Array]:
    """Under the names that `decoder_graph` looks for. It also takes NAME.bias, and the embedding's NAME.factors."""
    if not isinstance(weights, Blocks):
        return {f"{name}.weight": weights if name == EMBEDDING else weights.T}
    zero_points = {} if weights.zero_points is None else {f"{name}.zero_points": in_pairs(weights.zero_points)}
    return {f"{name}.codes": weights.codes, f"{name}.scales": weights.scales} | zero_points


def decoder_graph(design: Architecture, constants: Mapping[str, Array]) -> Graph:
    return _Assembly(design, constants).graph()


class _Assembly:
    def __init__(self, design: Architecture, constants: Mapping[str, Array]) -> None:
        self._design, self._constants = design, dict(constants)
        self._nodes: dict[str, Node] = {}

    def graph(self) -> Graph:
        design = self._design
        shared = [*self._lengths(), *self._rotary_tables()]
        x = self._embedded()
        normal = self._norm(in_layer(0, FIRST_NORM), x)
        for layer in range(design.layers):
            normal, x = self._added(in_layer(layer, SECOND_NORM), x, self._attention(layer, normal, shared))
            following = in_layer(layer + 1, FIRST_NORM) if layer + 1 < design.layers else LAST_NORM
            normal, x = self._added(following, x, self._feed_forward(layer, normal))
        self._project(HEAD, normal, design.width, EMBEDDING if design.is_tied else HEAD)
        self._nodes[HEAD].outputs = ["logits"]

        def caches(pattern: str, length: str) -> list[Port]:
            shape = "batch_size", design.cache_heads, length, design.head_size
            names = (pattern % layer + kind for layer in range(design.layers) for kind in ("key", "value"))
            return [Port(name, FLOAT32, shape) for name in names]

        inputs = [
            Port("input_ids", INT64, ("batch_size", "sequence_length")),
            Port("attention_mask", INT64, ("batch_size", "total_sequence_length")),
            *caches(_PAST, "past_sequence_length"),
        ]
        logits = Port("logits", FLOAT32, ("batch_size", "sequence_length", design.vocabulary_size))
        outputs = [logits, *caches(_PRESENT, "total_sequence_length")]
        return Graph(list(self._nodes.values()), self._constants, inputs, outputs)

    def _add(self, op: str, name: str, *inputs: str | Array, **attributes: Any) -> str:
        """Its output has its name. A name that is taken stands for the same node."""
        names = [each if isinstance(each, str) else f"{name}/input_{at}" for at, each in enumerate(inputs)]
        self._constants |= {key: each for key, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        self._nodes.setdefault(name, Node(op, name, names, [name], attributes, 1 if _MICROSOFT in op else _OPSET))
        return name

    def _lengths(self) -> list[str]:
        """Each sequence's last position, and the mask's width."""
        counts = self._add("ReduceSum", "mask/counts", "attention_mask", np.array([1], INT64), keepdims=0)
        last = self._add("Sub", "mask/last", counts, np.array([1], INT64))
        width = self._add(
            "Gather", "mask/width", self._add("Shape", "mask/shape", "attention_mask"), np.array(1, INT64)
        )
        return [self._add("Cast", f"{name}/int32", name, to=TensorProto.INT32) for name in (last, width)]

    def _rotary_tables(self) -> list[str]:
        """Engines fold these at load. Stored, they would take 64 MiB for a context of 128K."""
        frequencies, amplitude = self._design.rotary
        limits = (np.array(each, FLOAT32) for each in (0, self._design.context_length, 1))
        positions = self._add("Range", "rotary/range", *limits)
        column = self._add("Unsqueeze", "rotary/positions", positions, np.array([1], INT64))
        angles = self._add("Mul", "rotary/angles", column, frequencies)
        tables = [self._add(op, f"rotary/{op}", angles) for op in ("Cos", "Sin")]
        if amplitude == 1:
            return tables
        return [self._add("Mul", f"{name}/scaled", name, np.array(amplitude, FLOAT32)) for name in tables]

    def _block_parameters(self, name: str) -> tuple[list[str], dict[str, int]]:
        """ONNX Runtime wants scales of the activations' type, and folds the cast at load."""
        scales = self._add("Cast", f"{name}/scales", f"{name}.scales", to=TensorProto.FLOAT)
        zero_points = [key] if (key := f"{name}.zero_points") in self._constants else []
        bits = self._constants[f"{name}.codes"].shape[2] * 8 // BLOCK
        return [scales, *zero_points], {"bits": bits, "block_size": BLOCK}

    def _embedded(self) -> str:
        if (codes := f"{EMBEDDING}.codes") not in self._constants:
            return self._add("Gather", EMBEDDING, f"{EMBEDDING}.weight", "input_ids")
        parameters, sizes = self._block_parameters(EMBEDDING)
        rows = self._add("Reshape", f"{EMBEDDING}/rows", codes, np.array([0, -1], INT64))
        x = self._add(f"{_MICROSOFT}GatherBlockQuantized", EMBEDDING, rows, "input_ids", *parameters, **sizes)
        if self._design.width % BLOCK:
            x = self._add("Slice", f"{EMBEDDING}/unpadded", x, *np.array([[0], [self._design.width], [2]], INT64))
        return self._add("Div", f"{EMBEDDING}/unscaled", x, f"{EMBEDDING}.factors")

    def _project(self, name: str, x: str, depth: int, owner: str | None = None) -> str:
        """With the weights of `owner`, by default its own."""
        owner = owner or name
        if (codes := f"{owner}.codes") in self._constants:
            parameters, sizes = self._block_parameters(owner)
            sizes |= {"K": depth, "N": len(self._constants[codes]), "accuracy_level": _INTEGER_SUMS}
            x = self._add(f"{_MICROSOFT}MatMulNBits", name, x, codes, *parameters, **sizes)
        else:
            weights = f"{owner}.weight"
            weights = self._add("Transpose", f"{name}/weights", weights) if owner == EMBEDDING else weights
            x = self._add("MatMul", name, x, weights)
        return self._add("Add", f"{name}/biased", x, bias) if (bias := f"{name}.bias") in self._constants else x

    def _norm(self, name: str, x: str) -> str:
        options = {"axis": -1, "epsilon": self._design.epsilon, "stash_type": TensorProto.FLOAT}
        return self._add("SimplifiedLayerNormalization", name, x, f"{name}.weight", **options)

    def _added(self, name: str, x: str, branch: str) -> tuple[str, str]:
        """The sum, normalized and not."""
        op = f"{_MICROSOFT}SkipSimplifiedLayerNormalization"
        self._add(op, name, x, branch, f"{name}.weight", epsilon=self._design.epsilon)
        if name != LAST_NORM:
            self._nodes[name].outputs += ["", "", f"{name}/sum"]
        return name, f"{name}/sum"

    def _head_norm(self, name: str, x: str) -> str:
        heads = self._add("Reshape", f"{name}/heads", x, np.array([0, 0, -1, self._design.head_size], INT64))
        return self._add("Reshape", f"{name}/joined", self._norm(name, heads), np.array([0, 0, -1], INT64))

    def _attention(self, layer: int, x: str, shared: list[str]) -> str:
        design, name = self._design, in_layer(layer, "self_attn")
        queries, keys, values = (self._project(in_layer(layer, each), x, design.width) for each in (QUERY, KEY, VALUE))
        if design.has_head_norms:
            queries = self._head_norm(in_layer(layer, QUERY_NORM), queries)
            keys = self._head_norm(in_layer(layer, KEY_NORM), keys)
        self._add(
            f"{_MICROSOFT}GroupQueryAttention", name, queries, keys, values, _PAST % layer + "key",
            _PAST % layer + "value", *shared, num_heads=design.heads, kv_num_heads=design.cache_heads, do_rotary=1,
            local_window_size=design.windows[layer] or -1,
        )  # fmt: skip
        self._nodes[name].outputs += [_PRESENT % layer + "key", _PRESENT % layer + "value"]
        return self._project(in_layer(layer, MIX), name, design.heads * design.head_size)

    def _feed_forward(self, layer: int, x: str) -> str:
        design, name = self._design, in_layer(layer, "mlp")
        gate, up = (self._project(in_layer(layer, each), x, design.width) for each in (GATE, UP))
        opened = self._add("Mul", f"{name}/silu", gate, self._add("Sigmoid", f"{name}/sigmoid", gate))
        return self._project(in_layer(layer, DOWN), self._add("Mul", f"{name}/gated", opened, up), design.hidden_width)


def genai_config(design: Architecture, settings: Settings) -> dict[str, Any]:
    """It takes the likeliest token unless it is told otherwise, as `LanguageModel` does."""
    decoder = {
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "filename": MODEL_FILE, "head_size": design.head_size, "hidden_size": design.width,
        "num_attention_heads": design.heads, "num_key_value_heads": design.cache_heads,
        "num_hidden_layers": design.layers,
        "inputs": {
            "input_ids": "input_ids", "attention_mask": "attention_mask", "past_key_names": f"{_PAST}key",
            "past_value_names": f"{_PAST}value",
        },
        "outputs": {
            "logits": "logits", "present_key_names": f"{_PRESENT}key", "present_value_names": f"{_PRESENT}value",
        },
    }  # fmt: skip
    model = {
        "type": design.family, "vocab_size": design.vocabulary_size, "context_length": design.context_length,
        "decoder": decoder,
    }  # fmt: skip
    if settings.start_tokens:
        model["bos_token_id"] = settings.start_tokens[0]
    if ends := list(dict.fromkeys(settings.end_tokens)):
        model |= {"eos_token_id": ends, "pad_token_id": ends[0]}
    search = {"do_sample": False, "max_length": design.context_length, "past_present_share_buffer": True}
    return {"model": model, "search": search}
