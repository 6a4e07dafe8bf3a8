"""Quantizes the Llama family of language models straight from their safetensors, a layer at a time."""

from .checkpoint import is_built_directly
from .writing import write_language_model

__all__ = ["is_built_directly", "write_language_model"]
