"""Reads the symbols that an object file needs. LLVM's loader aborts on one that it cannot find."""

from __future__ import annotations

import struct
from collections.abc import Iterator


def undefined_symbols(code: bytes) -> list[str]:
    """For 64-bit little-endian ELF (also the JIT's format on Windows) and Mach-O."""
    offsets = _undefined_in_elf(code) if code.startswith(b"\x7fELF") else _undefined_in_mach_o(code)
    names = (code[offset : code.index(b"\0", offset)].decode() for offset in offsets)
    return [name for name in names if name]


def _undefined_in_elf(code: bytes) -> Iterator[int]:
    symbol_table_type = 2
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + index * entry_size) for index in range(count)]
    for section_type, start, size, strings_section in sections:
        if section_type == symbol_table_type:
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if section == 0:
                    yield sections[strings_section][1] + name


def _undefined_in_mach_o(code: bytes) -> Iterator[int]:
    symbol_table_command, header_size = 2, 32
    position = header_size
    for _ in range(struct.unpack_from("<16xI", code)[0]):
        command, size = struct.unpack_from("<II", code, position)
        if command == symbol_table_command:
            start, count, strings = struct.unpack_from("<III", code, position + 8)
            for name, section in struct.iter_unpack("<IxB10x", code[start : start + 16 * count]):
                if section == 0:
                    yield strings + name
        position += size
