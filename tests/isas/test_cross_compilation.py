"""Every kind of kernel compiles for every back end and operating system, and the inner loops are as meant."""

import functools
import importlib
import inspect
import pkgutil
import re
import runpy
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import pytest
from backends import has_long_chains

import exact8.kernels
from exact8 import jit
from exact8.isa import REGISTRY
from exact8.isa.selftest import _Exercise
from exact8.jit import F16, F32, F64, I8, I32, I64, U8, compiler
from exact8.jit.objects import undefined_symbols
from exact8.kernels import bands, probes, together
from exact8.kernels.blocks.layout import BlockLayout
from exact8.kernels.blocks.lookup import LookUpBlocks
from exact8.kernels.blocks.multipliers import FloatBlocks, IntegerBlocks
from exact8.kernels.conv import depthwise, pooling
from exact8.kernels.conv.line_pairs import DepthwiseLinePairs
from exact8.kernels.conv.patches import CopyPatches, ListPatches
from exact8.kernels.conv.winograd import Winograd
from exact8.kernels.formula import elementwise, stages
from exact8.kernels.formula.in_registers import RegisterStage
from exact8.kernels.formula.ranges import tracking_range
from exact8.kernels.formula.terms import Term, accumulator, linearize
from exact8.kernels.matmul import attention, cached_attention, centring, chains, corrections
from exact8.kernels.matmul.gemm import Gemm
from exact8.kernels.matmul.multipliers import multiplier_for
from exact8.kernels.matmul.multipliers.long_chains import ChainMultiplier
from exact8.kernels.matmul.multipliers.short_sums import CorrectedMultiplier
from exact8.kernels.matmul.panel_product import PanelProduct
from exact8.kernels.moves import gather, interleave, scatter, transpose
from exact8.kernels.rows import dynamic, extremes, normalization, running, symmetric
from exact8.kernels.rows.reduction import Reduce, Reduction
from exact8.kernels.view import View
from exact8.numerics import Codes
from exact8.runtime import Ref, floats, scheduler

INNER_LOOPS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/inner_loops.py"))
SYSTEMS = {
    "linux": ("unknown-linux-gnu", b"\x7fELF"),
    "macos": ("apple-darwin23.0.0", b"\xcf\xfa\xed\xfe"),
    "windows": ("pc-windows-msvc", b"\x7fELF"),
}
TARGETS = [
    (name, architecture, system)
    for name, isa in REGISTRY.items()
    for architecture in (("x86_64", "aarch64") if name == "portable" else (isa.target.architecture,))
    for system in SYSTEMS
]


@pytest.fixture
def pretend(monkeypatch):
    compiler.llvm.initialize_all_targets()  # The compiler sets up only that of the machine that it thinks it is on.
    compiler.llvm.initialize_all_asmprinters()

    def compile_as_on(architecture, system):
        monkeypatch.setattr(compiler, "_host_triple", lambda: f"{architecture}-{SYSTEMS[system][0]}")
        monkeypatch.setattr(compiler, "_machine", functools.cache(compiler._machine.__wrapped__))

    return compile_as_on


def library_prone_formula(isa):
    """The operations that LLVM would turn into library calls, if they were written the obvious way."""
    x = Term.load(View.of(np.zeros(2, np.float16))).to(F32)
    for name in ("exp", "expm1", "tanh", "sigmoid", "log", "softplus", "erf", "sin", "cos", "sqrt", "round", "floor"):
        x = x.apply(name)
    x = x + x.apply("cast", type=U8).apply("look_up", Term.table(np.zeros(256, np.uint8))).to(F32)
    x = x.apply("power", 3).apply("fma", 2, 1).apply("cast", type=I64).apply("integer_divide", 3)
    instructions, views = linearize(x.apply("cast", type=F64).apply("cast", type=F16))
    tensor, constant = elementwise.Varies.BY_COLUMN, elementwise.Varies.NEVER
    return elementwise.Evaluate(isa, instructions, (tensor, *[constant] * len(views[1:]), tensor))


def stage_of(isa, formula):
    return elementwise.output_stage(isa, formula, View.of(np.zeros((2, 3), formula.type.dtype)))


def requantization(isa, sums=I32):
    """None where stages do not run in registers."""
    value = (accumulator(sums) + np.ones(3)).to(F32) * np.full(3, 0.25)
    return RegisterStage.of(
        stage_of(
            isa, stages.finish(value, stages.ResultFormat(U8.dtype, Codes(U8.dtype, np.ones(()), np.ones((), int))))
        )
    )


def every_kind(isa):
    architecture, stage = isa.target.architecture, requantization(isa)
    for dot in (*isa.dots, isa.float_dot):
        multiplier, weights = multiplier_for(isa, dot), np.zeros((1, 1, 1), "u1" if dot.weights == I8 else "f4")
        yield from (Gemm(multiplier), probes.MultiplyProbe(isa, dot))
        yield PanelProduct(isa, dot, dot.channels, False, requantization(isa, dot.sums), isa.has_masks)
        yield multiplier.pack_step(View.of(weights), Ref(), Ref(), 1).kernel
        if dot.sums_in_int16:
            yield from (Gemm(ChainMultiplier(CorrectedMultiplier(isa, dot))), corrections.Trim(isa, dot))
    nibbles, whole_bytes = BlockLayout(isa, 4, 32, "float16", F32), BlockLayout(isa, 8, 256, "bfloat16", U8)
    yield from (Gemm(IntegerBlocks(isa, nibbles)), Gemm(IntegerBlocks(isa, whole_bytes)))
    yield from (Gemm(FloatBlocks(isa, nibbles)), LookUpBlocks(isa, nibbles))
    dot = cached_attention.cache_dot(isa, 64)
    yield cached_attention.AppendToCache(isa, dot.channels, dot.channels)
    yield cached_attention.CachedAttention(isa, dot, dot)
    if isa.word_dot:
        yield from (Winograd(isa, isa.word_dot, codes, 64, last) for codes, last in ((U8, 1), (I8, 2)))
    if has_long_chains(isa):
        yield from (centring.Centre(isa), chains.LargestSquares(isa), chains.MultiplyChains(isa))
    if stage:
        yield DepthwiseLinePairs(isa, I8, 4 if isa.lane_dot else 2, (3, 3), (2, 2), stage)
        yield DepthwiseLinePairs(isa, F32, 1, (3, 3), (1, 1), None)
    yield from (bands.RunBands(isa), together.RunTogether(isa), ListPatches(isa), interleave.Interleave(isa, U8, 3))
    yield stage_of(isa, tracking_range(accumulator(F32), Ref())).kernel
    yield depthwise.Depthwise(isa, U8, 2 * isa.lanes, gathered=False, taps=9)
    yield depthwise.Depthwise(isa, I8, 2 * isa.lanes, gathered=True, taps=None)
    yield from (
        pooling.FloatDepthwise(isa, F32),
        pooling.PoolWindow(isa, U8, Reduction.MAX),
        pooling.PoolWindow(isa, F32, Reduction.SUM),
    )
    yield from (attention.Attention(isa), normalization.Softmax(isa, log=True), normalization.Normalize(isa))
    yield from (Reduce(isa, F32, Reduction.SUM), Reduce(isa, I32, Reduction.MIN))
    yield from (extremes.FindExtreme(isa, F32, Reduction.MAX, last=True), scatter.Scatter(isa))
    yield running.Accumulate(isa, F32, Reduction.SUM, exclusive=True, reverse=True)
    yield from (dynamic.FindRange(isa), dynamic.QuantizeToRange(isa), symmetric.QuantizeRows(isa, F16, F16))
    yield symmetric.QuantizeUnsignedRows(isa, F32, F32)
    yield from (transpose.Transpose(isa, element) for element in (U8, I32, F32))
    yield from (symmetric.DivideRows(isa, F32, F32), symmetric.DivideSkewedRows(isa, F32, F32), probes.ReadProbe(isa))
    yield from (gather.Gather(isa), CopyPatches(isa, flip=True), elementwise.Map(isa), library_prone_formula(isa))
    yield from (scheduler.RunProgram(architecture), scheduler.WorkerLoop(architecture), _Exercise(isa))
    yield from (floats._SwitchControl(architecture, restores) for restores in (False, True))


def test_no_kind_of_kernel_is_left_out():
    def descendants(base):
        return {each for child in base.__subclasses__() for each in (child, *descendants(child))}

    for module in pkgutil.walk_packages(exact8.kernels.__path__, "exact8.kernels."):
        importlib.import_module(module.name)
    ours = {kind for kind in descendants(jit.Kernel) if kind.__module__.startswith("exact8.") and is_dataclass(kind)}
    leaves = {kind for kind in ours if not kind.__subclasses__() and not inspect.isabstract(kind)}
    assert leaves | {symmetric.QuantizeRows, symmetric.DivideRows, Reduce} == set(
        map(type, every_kind(REGISTRY["avx2"]))
    )


@pytest.mark.parametrize(("name", "architecture", "system"), TARGETS)
def test_kernels_need_no_library(pretend, name, architecture, system):
    pretend(architecture, system)
    for kernel in every_kind(REGISTRY[name]):
        code = compiler._object(kernel)
        assert code.startswith(SYSTEMS[system][1])
        # Windows itself probes a frame of over a page, which only the long formula has.
        may_probe = system == "windows" and isinstance(kernel, elementwise.Evaluate)
        assert undefined_symbols(code) in ([], [compiler._WINDOWS_STACK_PROBE] * may_probe), kernel


@pytest.mark.parametrize("name", ["avx2", "neon", "portable"])
def test_float64_functions_need_no_library(pretend, name):
    isa, x = REGISTRY[name], Term.load(View.of(np.zeros(2)))
    pretend(isa.target.architecture, "linux")
    instructions, _ = linearize(x.apply("tan").apply("asin").apply("acosh").apply("erf").apply("power", x))
    kernel = elementwise.Evaluate(isa, instructions, (elementwise.Varies.BY_COLUMN,) * 2)
    assert undefined_symbols(compiler._object(kernel)) == []


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", [name for name in REGISTRY if name != "portable"])
def test_inner_loops_use_their_instruction_and_spill_nothing(pretend, name, system):
    isa, (multiply, products, _) = REGISTRY[name], INNER_LOOPS["BACK_ENDS"][name]
    pretend(isa.target.architecture, system)
    fma = "vfmadd" if isa.target.architecture == "x86_64" else "fmla"
    for dot, instruction, each in [*((dot, multiply, products) for dot in isa.dots), (isa.float_dot, fma, 1)]:
        assembly = jit.assembly(PanelProduct(isa, dot, dot.channels, False, requantization(isa, dot.sums)))
        loop = "\n".join(INNER_LOOPS["inner_loop"](assembly, instruction))
        frame_pointers = re.findall(r"movq\s%rsp, %(rbp)|(?:mov|add)\s(x29), sp", assembly)
        stack = {"rsp", "sp", *map("".join, frame_pointers)}
        assert loop.count(instruction) * each * isa.lanes == dot.rows * dot.channels * dot.depth, dot
        assert not stack & set(re.findall(r"\w+", loop)), f"{dot} spills:\n{loop}"
    if has_long_chains(isa):
        for count in INNER_LOOPS["CHAIN_TILES"]:
            loop = "\n".join(INNER_LOOPS["inner_loop"](jit.assembly(chains.MultiplyChains(isa)), multiply, count))
            assert loop.count("vpaddw") == count
            assert "%rsp" not in loop
