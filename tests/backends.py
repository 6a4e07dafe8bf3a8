"""The back ends under test: those that this CPU runs, and stand-ins for the VNNI ones that it does not.

A stand-in has the real tiles, packing and loop nests. It is compiled for AVX2, with its own instructions written out.
"""

from dataclasses import asdict, dataclass

from exact8 import available_isas
from exact8.isa import REGISTRY, Isa
from exact8.isa.vnni import Avx512Vnni, AvxVnni, Vpdpbusd, Vpdpwssd
from exact8.kernels.matmul.multipliers import integer_multipliers
from exact8.kernels.matmul.multipliers.long_chains import ChainMultiplier


@dataclass(frozen=True, kw_only=True)
class DefinedVpdpbusd(Vpdpbusd):
    def multiply_add(self, sums, activations, weights):
        """Each lane gains the products of its four unsigned and four signed bytes."""
        for shift in (0, 8, 16, 24):
            sums = sums + ((activations >> shift) & 0xFF) * ((weights << (24 - shift)) >> 24)
        return sums


@dataclass(frozen=True, kw_only=True)
class DefinedVpdpwssd(Vpdpwssd):
    def multiply_add(self, sums, activations, weights):
        return sums + (activations << 16 >> 16) * (weights << 16 >> 16) + (activations >> 16) * (weights >> 16)


@dataclass(frozen=True)
class SubstitutedAvxVnni(AvxVnni):
    name = "avx-vnni-substituted"
    dots = tuple(DefinedVpdpbusd(**asdict(dot)) for dot in AvxVnni.dots)
    lane_dot, word_dot = dots[0], DefinedVpdpwssd(**asdict(AvxVnni.word_dot))
    target = REGISTRY["avx2"].target


@dataclass(frozen=True)
class SubstitutedAvx512Vnni(Avx512Vnni):
    name = "avx512-vnni-substituted"
    dots = tuple(DefinedVpdpbusd(**asdict(dot)) for dot in Avx512Vnni.dots)
    lane_dot, word_dot = dots[0], DefinedVpdpwssd(**asdict(Avx512Vnni.word_dot))
    saturate, look_up = Isa.saturate, Isa.look_up
    target = REGISTRY["avx2"].target


BACK_ENDS = {name: REGISTRY[name] for name in available_isas()}
for real, stand_in in (("avx-vnni", SubstitutedAvxVnni()), ("avx512-vnni", SubstitutedAvx512Vnni())):
    if "avx2" in BACK_ENDS and real not in BACK_ENDS:
        BACK_ENDS[stand_in.name] = stand_in


def has_long_chains(isa):
    return any(isinstance(multiplier, ChainMultiplier) for multiplier in integer_multipliers(isa))


def use(name, monkeypatch):
    monkeypatch.setitem(REGISTRY, name, BACK_ENDS[name])
    monkeypatch.setenv("EXACT8_ISA", name)
