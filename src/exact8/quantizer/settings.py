"""The options of one quantization, checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from exact8.progress import Progress

from .exclusions import Exclusions
from .goals import Goal
from .ranges import Method


@dataclass(frozen=True)
class Settings:
    bits: int
    method: Method
    goal: Goal
    exclusions: Exclusions
    threads: int
    progress: Progress

    def __post_init__(self) -> None:
        check_bits(self.bits)
        if self.method not in get_args(Method):
            raise ValueError(f"method must be one of {', '.join(get_args(Method))}, not {self.method!r}")

    def check_for_int8(self) -> None:
        if self.bits != 8:
            raise ValueError(
                "4 bits are for a Llama, Mistral, Qwen2 or Qwen3 language model in safetensors, given as its folder or"
                " as hf://OWNER/REPO. Other models get 8"
            )


def check_bits(bits: object) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
