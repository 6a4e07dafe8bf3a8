"""Compiles kernels and loads them into this process. Loaded code stays for the life of the process."""

from __future__ import annotations

import atexit
import ctypes
import errno
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, ParamSpec, TypeVar

import llvmlite
from llvmlite import binding as llvm

from . import cache
from .kernel import Kernel, Target
from .objects import undefined_symbols
from .room import reserved
from .shielding import shielded

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_GENERATORS = ("jit", "isa", "runtime", "kernels")
"""All that emits code is defined in these packages, or a change to it would leave stale kernels in the cache."""
_WINDOWS_STACK_PROBE = "__chkstk"  # Called by functions with a large frame, and found in the process.
# Generous: where address space is short, glibc gives a new thread a page for each allocation.
_ROOM_TO_COMPILE, _ROOM_TO_LOAD = 64 << 20, 16 << 20

_addresses: dict[Kernel, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that inherited LLVM in mid-compilation would hang on LLVM's own lock.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _uses_llvm(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For every way into llvmlite: one thread at a time, and out of reach of signal handlers."""

    @functools.wraps(work)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        def locked() -> Result:
            with _lock:
                return work(*args, **kwargs)

        return shielded(locked)

    return guarded


@atexit.register
def _wait_for_llvm() -> None:
    """A compilation outlives an interrupted caller, and would crash once LLVM's globals are destroyed."""
    with _lock:
        pass


def host_architecture() -> str:
    """The architecture of this process, which under emulation is not the machine's."""
    name: str = _host_triple().partition("-")[0]
    return {"arm64": "aarch64"}.get(name, name)


@_uses_llvm
def host_features() -> frozenset[str]:
    """The features that both the CPU and the operating system support, where LLVM can tell."""
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def address(kernel: Kernel) -> int:
    """Where the kernel's code starts: from memory, from the disk cache, or newly compiled."""
    return _addresses.get(kernel) or _first_address(kernel)


@functools.cache
def function(kernel: Kernel, *, keeps_gil: bool = False) -> Callable[..., None]:
    """The kernel as a Python function of addresses and integers.

    A call releases the GIL, unless it `keeps_gil`: then it raises any exception that the kernel leaves pending.
    """
    types = [ctypes.c_void_p if pointer else ctypes.c_int64 for pointer in kernel.parameter_is_pointer()]
    return (ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE)(None, *types)(address(kernel))


def bound_call(kernel: Kernel, *pointers: int | bytes) -> Callable[[], None]:
    """As `function(kernel, keeps_gil=True)` on these. Converting them only once halves the cost of a call."""
    return functools.partial(ctypes.PYFUNCTYPE(None)(address(kernel)), *map(ctypes.c_void_p.from_param, pointers))


@_uses_llvm
def assembly(kernel: Kernel) -> str:
    """The kernel's assembly text, for any target."""
    return str(_machine(kernel.target).emit_assembly(_module(kernel)))


@_uses_llvm
def _first_address(kernel: Kernel) -> int:
    if kernel not in _addresses:
        _addresses[kernel] = _load(kernel.symbol, _cached_object(kernel))
    return _addresses[kernel]


def _cached_object(kernel: Kernel) -> bytes:
    key = f"{kernel.symbol}-{_generator_digest()}"
    code = cache.read(key)
    if code is None:
        code = _object(kernel)
        cache.write(key, code)
    return code


def _object(kernel: Kernel) -> bytes:
    reserved(_ROOM_TO_COMPILE).close()
    code = bytes(_machine(kernel.target).emit_object(_module(kernel)))
    if missing := [name for name in undefined_symbols(code) if name != _WINDOWS_STACK_PROBE]:
        raise RuntimeError(f"{kernel} needs symbols that nothing defines: {missing}")
    return code


def _module(kernel: Kernel) -> Any:
    """The kernel's IR with its variables in registers. Kernels are written as they should run, so LLVM
    optimises nothing else before it selects instructions."""
    machine = _machine(kernel.target)
    module = llvm.parse_assembly(kernel.ir())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _load(symbol: str, code: bytes) -> int:
    reserved(_ROOM_TO_LOAD).close()
    _check_executable_memory()
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def _check_executable_memory() -> None:
    """The loader ignores a refusal, and the first call would crash. A process can be restricted at any time."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("there is no room for a kernel's code") from None
        raise PermissionError(
            error.errno,
            "this process is denied executable memory, which exact8 needs for the kernels that it compiles. Lift the"
            " restriction: systemd's MemoryDenyWriteExecute, prctl's PR_SET_MDWE, SELinux's deny_execmem, or on macOS"
            " a hardened runtime without the allow-unsigned-executable-memory entitlement",
        ) from None


@functools.cache
def _engine() -> Any:
    machine = _machine.__wrapped__(Target(host_architecture()))  # The engine takes ownership of it.
    # llvmlite's own memory manager keeps an object's code near its constants, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    # Never freed: worker threads may still be in its code while the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@functools.cache
def _machine(target: Target) -> Any:
    if target.architecture == host_architecture():  # The others would bring megabytes of LLVM into memory.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    triple = f"{target.architecture}-{_host_triple().partition('-')[2]}"
    if "windows" in triple:  # The loader is reliable only for ELF, which llvmlite picks only for its own code model.
        triple += "-elf"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
        jit=True,
    )


@functools.cache
@_uses_llvm
def _host_triple() -> str:
    return str(llvm.get_process_triple())


@functools.cache
def _generator_digest() -> str:
    """Changes with anything besides a kernel's own fields that could change its code."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info} {_host_triple()}".encode())
    for name in _GENERATORS:
        for source in _sources(resources.files("exact8") / name):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _sources(path: Traversable) -> Iterator[Traversable]:
    if path.is_dir() and path.name != "__pycache__":
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            yield from _sources(child)
    elif path.name.endswith((".py", ".pyc")):
        yield path
