"""Detection on each operating system, and the self-test."""

import ctypes
import os
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import exact8
from exact8 import isa as registry
from exact8 import jit
from exact8.isa import REGISTRY, Portable, choose_isa, detection
from exact8.isa.avx2 import X86_64_V3
from exact8.isa.portable import WideningDot
from exact8.isa.selftest import find_fault

ARM = ["neon-i8mm", "neon-dot", "neon", "portable"]
EMULATED = {"max": ARM, "neoverse-n1": ARM[1:], "cortex-a53": ARM[2:]}
AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
choose_afresh = choose_isa.__wrapped__


@pytest.mark.skipif(os.environ.get("QEMU_CPU") not in EMULATED, reason="needs a CPU whose features are known")
def test_the_emulated_cpu_gets_its_back_end():
    expected = EMULATED[os.environ["QEMU_CPU"]]
    assert exact8.available_isas() == expected
    assert choose_isa("").isa.name == expected[0]


@pytest.mark.parametrize("name", [name for name in REGISTRY if name not in exact8.available_isas()])
def test_a_back_end_that_this_cpu_lacks_is_an_error(name, monkeypatch):
    monkeypatch.setenv("EXACT8_ISA", name)
    with pytest.raises(ValueError, match=f"EXACT8_ISA is '{name}', but this CPU cannot run it: .* choose from"):
        exact8.quantize(np.ones(1, np.float32), exact8.Quantization())


def linux(dotprod, i8mm):
    words = {16: 0xFFFFF | dotprod << 20, 26: 0x1FFF | i8mm << 13}
    return SimpleNamespace(getauxval=lambda kind: words[kind])


def macos(dotprod, i8mm):
    def sysctlbyname(name, answer, *_):
        known = {b"hw.optional.arm.FEAT_DotProd": dotprod} | ({b"hw.optional.arm.FEAT_I8MM": 1} if i8mm else {})
        answer._obj.value = known.get(name, 1)  # After a failure it means nothing.
        return 0 if name in known else -1

    return SimpleNamespace(sysctlbyname=sysctlbyname)


def windows(dotprod, i8mm):
    return SimpleNamespace(IsProcessorFeaturePresent={43: dotprod, 66: i8mm}.__getitem__)


def available_on(monkeypatch, architecture, platform):
    monkeypatch.setattr(jit, "host_architecture", lambda: architecture)
    monkeypatch.setattr(detection, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(registry, "usable_features", detection.usable_features.__wrapped__)
    return exact8.available_isas()


@pytest.mark.parametrize(("platform", "library"), [("linux", linux), ("darwin", macos), ("win32", windows)])
@pytest.mark.parametrize(("dotprod", "i8mm", "first"), [(1, 1, 0), (1, 0, 1), (0, 0, 2), (0, 1, 2)])
def test_arm_asks_the_operating_system(monkeypatch, platform, library, dotprod, i8mm, first):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library(dotprod, i8mm))
    assert available_on(monkeypatch, "aarch64", platform) == ARM[first:]


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32", "freebsd14"])
def test_arm_without_an_answer_is_plain_neon(monkeypatch, platform):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace())
    assert available_on(monkeypatch, "aarch64", platform) == ["neon", "portable"]


@pytest.mark.parametrize(
    ("architecture", "features", "expected"),
    [
        ("x86_64", (), []),
        ("x86_64", ("avx2", "avxvnni"), []),
        ("x86_64", (*X86_64_V3, *AVX512), ["avx2"]),
        ("x86_64", (*X86_64_V3, "avxvnni"), ["avx-vnni", "avx2"]),
        ("x86_64", (*X86_64_V3, *AVX512, "avx512vnni"), ["avx512-vnni", "avx2"]),
        ("riscv64", (*X86_64_V3, "neon"), []),
    ],
)
def test_a_back_end_needs_all_its_features(monkeypatch, architecture, features, expected):
    monkeypatch.setattr(jit, "host_features", lambda: frozenset(features))
    assert available_on(monkeypatch, architecture, "linux") == [*expected, "portable"]


def test_each_back_end_passes_its_self_test(isa):
    assert find_fault(REGISTRY[isa]) is None


@dataclass(frozen=True)
class SaturatingDot(WideningDot):
    """The classic fault: right until two products overflow int16."""

    def multiply_add(self, sums, activations, weights):
        even, odd = (a.to(jit.I32) * w.to(jit.I32) for a, w in zip(activations, weights, strict=True))
        pairs = jit.clamp(even + odd, *jit.I16.limits)
        return sums + pairs[0::2] + pairs[1::2]


def faulty(name, **members):
    """`portable` in all but these members and its class."""
    inherited = ("lanes", "float_tile", "dots", "target", "fma", "widen_half", "narrow_half")
    members = {member: vars(Portable)[member] for member in inherited} | {"name": name} | members
    return dataclass(frozen=True)(type(name, (registry.Isa,), members))()


@pytest.mark.parametrize(
    ("broken", "where"),
    [
        (faulty("saturates", dots=(SaturatingDot(),)), "widening multiplies"),
        (faulty("rounds_twice", fma=lambda _, a, b, c: a * b + c), "fma"),
        (faulty("wraps", saturate=lambda _, value, codes: value.to(codes)), "saturation to uint8"),
    ],
)
def test_a_faulty_back_end_gives_way_to_the_next(monkeypatch, broken, where):
    monkeypatch.setattr(registry, "REGISTRY", {broken.name: broken} | REGISTRY)
    for wanted in ("", broken.name):
        with pytest.warns(RuntimeWarning, match=f"{broken.name} back end: it failed its self-test .* in {where}"):
            choice = choose_afresh(wanted)
        assert choice.isa.name == exact8.available_isas()[1]
        assert where in choice.passed_over[broken.name]
