"""What a config.json says about a decoder's sizes and layers. A setting that is not followed is refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from exact8.generation.folder import ModelFolder
from exact8.generation.settings import Section
from exact8.graph.model import quoted

from .rotary import Rotary, read_rotary

CONFIG = "config.json"
EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens", "lm_head", "model.norm"
QUERY, KEY, VALUE, MIX = (f"self_attn.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = (f"mlp.{name}_proj" for name in ("gate", "up", "down"))
PROJECTIONS = QUERY, KEY, VALUE, MIX, GATE, UP, DOWN
FIRST_NORM, SECOND_NORM = "input_layernorm", "post_attention_layernorm"
QUERY_NORM, KEY_NORM = "self_attn.q_norm", "self_attn.k_norm"

MAX_LAYERS, MAX_WIDTH, MAX_HEAD_SIZE = 1024, 1 << 17, 1024
_MAX_ANGLES = 1 << 27


class _Family(NamedTuple):
    """With what transformers assumes where a config is silent."""

    class_name: str
    context_length: int
    cache_heads: int | None = None
    head_size: int | None = None


FAMILIES = {
    "llama": _Family("LlamaForCausalLM", 2048),
    "mistral": _Family("MistralForCausalLM", 131072, 8),
    "qwen2": _Family("Qwen2ForCausalLM", 32768, 32),
    "qwen3": _Family("Qwen3ForCausalLM", 32768, 32, 128),
}
_USUAL_WINDOW, _USUAL_FULL_LAYERS, _USUAL_EPSILON = 4096, 28, 1e-6
_FULL, _SLIDING = "full_attention", "sliding_attention"
_FOLLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"), "rope_interleaved": (False,), "partial_rotary_factor": (1,), "is_causal": (True,),
    "add_cross_attention": (False,), "is_encoder_decoder": (False,), "dual_chunk_attention_config": (),
    "per_layer_config": ({},), "attn_logit_softcapping": (), "final_logit_softcapping": (),
}  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary_size: int
    context_length: int
    width: int
    hidden_width: int
    heads: int
    cache_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int | None, ...]
    """For each layer, how many positions a token sees, with its own. None is all."""
    biased: tuple[str, ...]
    """The projections that have a bias."""
    is_tied: bool
    rotary: Rotary

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def has_head_norms(self) -> bool:
        return self.family == "qwen3"

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights in each layer. A matrix is [outputs, inputs]."""
        width, hidden = self.width, self.hidden_width
        queries, keys = self.heads * self.head_size, self.cache_heads * self.head_size
        return {
            QUERY: (queries, width), KEY: (keys, width), VALUE: (keys, width), MIX: (width, queries),
            GATE: (hidden, width), UP: (hidden, width), DOWN: (width, hidden), FIRST_NORM: (width,),
            SECOND_NORM: (width,),
        } | dict.fromkeys((QUERY_NORM, KEY_NORM) * self.has_head_norms, (self.head_size,))  # fmt: skip

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all weights, by the names of their modules."""
        table, own = (self.vocabulary_size, self.width), self.layer_shapes().items()
        inner = {in_layer(layer, name): shape for layer in range(self.layers) for name, shape in own}
        return {EMBEDDING: table, **inner, LAST_NORM: (self.width,)} | ({} if self.is_tied else {HEAD: table})


def in_layer(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{name}"


def family_of(entries: dict[str, object]) -> str | None:
    """None unless the config is that of a causal language model in one of the families."""
    name = entries.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        return None
    return name if entries.get("architectures") in (None, [FAMILIES[name].class_name]) else None


def read_architecture(folder: ModelFolder) -> Architecture:
    if (entries := folder.settings(CONFIG)) is None:
        raise folder.error(CONFIG, "is missing")
    config = Section(folder, CONFIG, entries)
    if (name := family_of(entries)) is None:
        raise config.error(f"is of none of {', '.join(each.class_name for each in FAMILIES.values())}")
    _refuse_unfollowed(config, entries)

    def required(key: str, most: int | None = None) -> int:
        if (size := config.size(key)) is None:
            raise config.error(f"is damaged: it has no {key}")
        if most and size > most:
            raise config.error(f"has a {key} of {size:,}, which is past the limit of {most:,}")
        return size

    family, width, heads = FAMILIES[name], required("hidden_size", MAX_WIDTH), required("num_attention_heads")
    cache_heads = (
        config.size("num_key_value_heads") if "num_key_value_heads" in config else family.cache_heads
    ) or heads
    head_size = config.size("head_dim") or family.head_size or width // heads
    context_length = config.size("max_position_embeddings") or family.context_length
    if heads % cache_heads:
        raise config.error(f"is damaged: {heads} attention heads cannot share a num_key_value_heads of {cache_heads}")
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise config.error(f"gives a head_dim of {head_size}, which must be even, and from 2 to {MAX_HEAD_SIZE}")
    if context_length * head_size > 2 * _MAX_ANGLES:
        most = 2 * _MAX_ANGLES // head_size
        raise config.error(f"has a max_position_embeddings of {context_length:,}, which is past the limit of {most:,}")
    return Architecture(
        name, required("vocab_size"), context_length, width, required("intermediate_size", MAX_WIDTH), heads,
        cache_heads, head_size, config.number("rms_norm_eps") or _USUAL_EPSILON,
        _windows(config, name, required("num_hidden_layers", MAX_LAYERS)), _biased(config, name),
        bool(config.flag("tie_word_embeddings")), read_rotary(config, head_size, context_length),
    )  # fmt: skip


def _refuse_unfollowed(config: Section, entries: dict[str, object]) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if entries.get(key) is not None:
            raise config.error(f"has a {key}, so the weights are quantized already: start from the float model")
    for key, followed in _FOLLOWED_VALUES.items():
        if (value := entries.get(key)) is not None and value not in followed:
            raise config.error(f"sets {key} to {quoted(str(value))}, which is not supported")
    if isinstance(classes := entries.get("auto_map"), dict) and "AutoModelForCausalLM" in classes:
        raise config.error("has an auto_map, so the model is defined by code of its own, which is never run")


def _biased(config: Section, family: str) -> tuple[str, ...]:
    if family == "qwen2":
        return QUERY, KEY, VALUE
    attention = family != "mistral" and bool(config.flag("attention_bias"))
    return (QUERY, KEY, VALUE, MIX) * attention + (GATE, UP, DOWN) * bool(family == "llama" and config.flag("mlp_bias"))


def _windows(config: Section, family: str, layers: int) -> tuple[int | None, ...]:
    is_qwen = family.startswith("qwen")
    window = None
    if family == "mistral" or (is_qwen and config.flag("use_sliding_window")):
        window = config.size("sliding_window") if "sliding_window" in config else _USUAL_WINDOW
    full = config.checked("max_window_layers", lambda value: type(value) is int, "a whole number")
    first = (_USUAL_FULL_LAYERS if full is None else full) if is_qwen else 0
    implied = [_SLIDING if window and layer >= first else _FULL for layer in range(layers)]
    kinds = config.checked(
        "layer_types", lambda x: isinstance(x, list) and len(x) == layers and all(y in (_FULL, _SLIDING) for y in x),
        f"{_FULL} or {_SLIDING} for each of the {layers} layers",
    ) or implied  # fmt: skip
    if kinds != implied and not (is_qwen and window):
        raise config.error("has layer_types that its model_type and sliding_window do not allow")
    return tuple(window if kind == _SLIDING else None for kind in kinds)
