"""Which instructions this process may use: those that the CPU has and the operating system has enabled."""

from __future__ import annotations

import ctypes
import functools
import sys

from exact8 import jit

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_MACOS_NAMES = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}
_WINDOWS_NUMBERS = {"dotprod": 43, "i8mm": 66}


@functools.cache
def usable_features() -> frozenset[str]:
    """In LLVM's names. When a question cannot be answered, the answer is no."""
    if jit.host_architecture() == "aarch64":
        return arm_features(sys.platform)
    # On x86 LLVM reads CPUID, and XCR0 for the registers that the operating system saves.
    return jit.host_features()


def arm_features(platform: str) -> frozenset[str]:
    """LLVM reads /proc/cpuinfo here, which under emulation describes another machine."""
    ask = {"linux": _ask_linux, "android": _ask_linux, "darwin": _ask_macos, "win32": _ask_windows}.get(platform)
    try:
        return frozenset(["neon", *filter(ask, ("dotprod", "i8mm"))] if ask else ["neon"])
    except (AttributeError, OSError):
        return frozenset(["neon"])


def _ask_linux(feature: str) -> bool:
    getauxval, (word, bit) = ctypes.CDLL(None).getauxval, _LINUX_BITS[feature]
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(getauxval(word) >> bit & 1)


def _ask_macos(feature: str) -> bool:
    answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    failed = sysctlbyname(_MACOS_NAMES[feature], ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
    return not failed and bool(answer.value)


def _ask_windows(feature: str) -> bool:
    return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(_WINDOWS_NUMBERS[feature]))
