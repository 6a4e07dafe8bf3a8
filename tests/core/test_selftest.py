"""The self-test sees a fault in any one of the x86 back ends' primitives."""

from dataclasses import asdict, dataclass

import pytest

from exact8 import available_isas
from exact8.isa.avx2 import Avx2, WordPairs
from exact8.isa.selftest import find_fault
from exact8.isa.vnni import AvxVnni, Vpdpbusd
from exact8.jit import I32


@dataclass(frozen=True)
class ForgetfulWords(WordPairs):
    def multiply_add(self, sums, activations, weights):
        return super().multiply_add(self.zero(), activations, weights)


@dataclass(frozen=True, kw_only=True)
class IdleLanes(Vpdpbusd):
    def multiply_add(self, sums, activations, weights):
        return sums


FAULTS = {
    "float32 to int32": {"nearest_int32": lambda _, x: x.to(I32)},
    "the dot of int16": {"word_dot": ForgetfulWords()},
    "the dot within lanes": {"lane_dot": IdleLanes(**asdict(AvxVnni.lane_dot))},
    "saturation to uint8": {
        "saturate": lambda isa, x, codes: x.to(codes) if x.type.lanes == 16 else Avx2.saturate(isa, x, codes)
    },
    "table lookup": {"look_up": lambda isa, table, at: Avx2.look_up(isa, table, at ^ 0x80 * (at.type.lanes == 16))},
}


@pytest.mark.skipif("avx2" not in available_isas(), reason="needs AVX2")
@pytest.mark.parametrize("where", FAULTS)
def test_it_names_the_fault(where):
    name = "faulty_" + where.replace(" ", "_")
    assert find_fault(dataclass(frozen=True)(type(name, (Avx2,), FAULTS[where] | {"name": name}))()) == where
