"""Pointers: loads, stores, atomics and calls."""

from __future__ import annotations

from .function import Function
from .types import BOOL, I32, I64, U8, Type
from .values import Operand, Value, as_value, coerce, compute, constant


class Pointer:
    """The address of an `element`. Offsets count elements, and only atomics need alignment."""

    def __init__(self, element: Type, name: str) -> None:
        self.element = element
        self.name = name

    @property
    def typed(self) -> str:
        return f"ptr {self.name}"

    def view(self, element: Type) -> Pointer:
        return Pointer(element, self.name)

    def as_integer(self) -> Value:
        return compute(I64, f"ptrtoint {self.typed} to i64")

    def __add__(self, offset: Value | int) -> Pointer:
        index = as_value(offset, I64).to(I64)
        return _pointer(self.element, f"getelementptr {self.element.ir}, {self.typed}, {index.typed}")

    def load(self, lanes: int = 1) -> Value:
        type = self.element.x(lanes)
        return compute(type, f"load {type.ir}, {self.typed}, align 1")

    def load_where(self, mask: Value) -> Value:
        """Lanes that the mask leaves out are zero, and their memory is not touched."""
        type, function = self.element.x(mask.type.lanes), Function.current()
        # LLVM 22 dropped the alignment from this intrinsic, but still reads the older form.
        name = f"llvm.masked.load.{type.suffix}.p0"
        function.declarations[name] = f"declare {type.ir} @{name}(ptr, i32, {mask.type.ir}, {type.ir})"
        return compute(type, f"call {type.ir} @{name}({self.typed}, i32 1, {mask.typed}, {type.ir} zeroinitializer)")

    def store(self, value: Operand) -> None:
        lanes = value.type.lanes if isinstance(value, Value) else 1
        Function.current().do(f"store {coerce(value, self.element.x(lanes)).typed}, {self.typed}, align 1")

    def store_where(self, mask: Value, value: Value) -> None:
        """The memory of lanes that the mask leaves out is not touched."""
        stored = coerce(value, self.element.x(mask.type.lanes))
        effect(f"masked.store.{stored.type.suffix}.p0", stored, self, constant(I32, 1), mask)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(value)

    def load_pointer(self, element: Type = U8) -> Pointer:
        return _pointer(element, f"load ptr, {self.typed}")

    def store_pointer(self, pointer: Pointer) -> None:
        Function.current().do(f"store {pointer.typed}, {self.typed}")

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """This pointer, or `other` if the condition holds."""
        return _pointer(self.element, f"select {condition.typed}, {other.typed}, {self.typed}")

    def opaque(self) -> Pointer:
        """The same address, which LLVM keeps in a register rather than derive it from others in a loop."""
        return _pointer(self.element, f"freeze {self.typed}")

    def prefetch(self) -> None:
        """Start loading this line into the second-level cache. Any address is safe."""
        read, second_level, data = (constant(I32, number) for number in (0, 2, 1))
        effect("prefetch.p0", self, read, second_level, data)

    def call(self, *arguments: Pointer | Value | int) -> None:
        """Call the kernel at this address."""
        Function.current().do(f"call void {self.name}({_listed(arguments)})")

    def call_for_pointer(self, *arguments: Pointer | Value | int) -> Pointer:
        """Call the C function at this address, which returns a pointer."""
        return _pointer(U8, f"call ptr {self.name}({_listed(arguments)})")

    def load_acquire(self) -> Value:
        return compute(self.element, f"load atomic {self.element.ir}, {self.typed} acquire, {self._aligned}")

    def store_release(self, value: Operand) -> None:
        stored = coerce(value, self.element)
        Function.current().do(f"store atomic {stored.typed}, {self.typed} release, {self._aligned}")

    def atomic_add(self, value: Operand) -> None:
        compute(self.element, f"atomicrmw add {self.typed}, {coerce(value, self.element).typed} acq_rel")

    def compare_and_swap(self, expected: Operand, value: Operand) -> Value:
        """Store `value` if the memory holds `expected`, and say whether it did."""
        old, new = coerce(expected, self.element), coerce(value, self.element)
        pair = Function.current().compute(f"cmpxchg {self.typed}, {old.typed}, {new.typed} acq_rel acquire")
        return compute(BOOL, f"extractvalue {{{self.element.ir}, i1}} {pair}, 1")

    @property
    def _aligned(self) -> str:
        return f"align {self.element.size}"


def _listed(arguments: tuple[Pointer | Value | int, ...]) -> str:
    return ", ".join((a if isinstance(a, Pointer) else as_value(a, I64)).typed for a in arguments)


def _pointer(element: Type, instruction: str) -> Pointer:
    return Pointer(element, Function.current().compute(instruction))


def stack(element: Type, count: int = 1) -> Pointer:
    """A small array on the stack. A frame over a page needs a probe on Windows, so use scratch for more."""
    return Pointer(element, Function.current().allocate(f"[{count} x {element.ir}]"))


def align_spills() -> None:
    """Give up a register for a frame pointer. Without one, a vector that is spilled may straddle two cache lines."""
    Function.current().aligns_stack = True


def effect(name: str, *arguments: Pointer | Value) -> None:
    """Call `llvm.<name>`, which returns nothing."""
    function = Function.current()
    types = ", ".join("ptr" if isinstance(a, Pointer) else a.type.ir for a in arguments)
    function.declarations[f"llvm.{name}"] = f"declare void @llvm.{name}({types})"
    function.do(f"call void @llvm.{name}({', '.join(a.typed for a in arguments)})")
