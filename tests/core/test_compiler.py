"""The kernel cache costs at worst a compilation, and the loader never meets a symbol that it lacks."""

import importlib
import itertools
import os
import pkgutil
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import run_python

import exact8
from exact8 import jit
from exact8.isa import Dot, Isa
from exact8.jit import Pointer, cache, compiler
from exact8.kernels.matmul.multipliers import Multiplier

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@dataclass(frozen=True)
class Store(jit.Kernel):
    number: int
    target = jit.Target(jit.host_architecture())

    def emit(self, out: Pointer):
        out.store(self.number)


@dataclass(frozen=True)
class Sine(jit.Kernel):
    target = jit.Target(jit.host_architecture())

    def emit(self, x: Pointer):
        x.view(jit.F32).store(jit.intrinsic("sin.f32", jit.F32, x.view(jit.F32).load()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EXACT8_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that were compiled, rather than found."""
    kernels, module = [], compiler._module
    monkeypatch.setattr(compiler, "_module", lambda kernel: kernels.append(kernel) or module(kernel))
    return kernels


def test_each_kernel_is_compiled_once(folder, compiled):
    first, second, again = (compiler._cached_object(Store(number)) for number in (1, 2, 1))
    assert first == again != second
    assert compiled == [Store(1), Store(2)]


@pytest.mark.parametrize("base", [jit.Kernel, Isa, Dot, Multiplier])
def test_what_emits_code_is_where_the_digest_looks(base):
    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}

    for module in pkgutil.walk_packages(exact8.__path__, "exact8."):
        if module.name != "exact8.__main__":
            importlib.import_module(module.name)
    ours = [kind for kind in descendants(base) if kind.__module__.startswith("exact8.")]
    assert ours
    assert [kind for kind in ours if kind.__module__.split(".")[1] not in compiler._GENERATORS] == []


@pytest.mark.parametrize("file", ["isa/base.py", "kernels/conv/window.py", "kernels/matmul/multipliers/direct.py"])
def test_the_digest_follows_files_at_any_depth(tmp_path, monkeypatch, file):
    digest = compiler._generator_digest.__wrapped__
    before = digest()
    for name in compiler._GENERATORS:
        shutil.copytree(Path(exact8.__file__).parent / name, tmp_path / name)
    monkeypatch.setattr(compiler.resources, "files", lambda _: tmp_path)
    assert digest() == before
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes() + b"#")
    assert digest() != before


def swap_for_another_kernel(entry):
    compiler._cached_object(Store(2))
    next(path for path in entry.parent.iterdir() if path != entry).replace(entry)


def flip_a_bit(entry):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        swap_for_another_kernel,
        pytest.param(lambda entry: entry.write_bytes(b""), id="empty"),
        pytest.param(lambda entry: entry.write_bytes(entry.read_bytes()[:-1]), id="truncated"),
        pytest.param(lambda entry: (entry.unlink(), entry.mkdir()), id="folder"),
        pytest.param(lambda entry: (entry.unlink(), os.mkfifo(entry)), id="pipe", marks=posix_only),
        pytest.param(lambda entry: entry.chmod(0o620), id="group can write", marks=posix_only),
        pytest.param(lambda entry: entry.chmod(0o602), id="anyone can write", marks=posix_only),
    ],
)
def test_a_bad_entry_is_compiled_again(folder, compiled, damage):
    code = compiler._cached_object(Store(1))
    damage(*folder.iterdir())
    assert compiler._cached_object(Store(1)) == code
    assert compiled.count(Store(1)) == 2
    assert len(list(folder.iterdir())) == 1


@posix_only
def test_another_users_entry_is_not_read(folder, monkeypatch):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.read("key") is None


def test_a_file_in_place_of_the_folder(folder):
    folder.write_text("mine")
    assert compiler._cached_object(Store(1))
    assert folder.read_text() == "mine"


@pytest.mark.parametrize("failing", ["open", "replace"])
def test_a_read_only_folder(folder, monkeypatch, failing):
    """Simulated, since permissions do not bind root."""

    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, failing, refuse)
        assert compiler._cached_object(Store(1))
    assert not list(folder.iterdir())


def test_processes_share_a_folder(folder):
    source = """
        import sys, numpy as np, exact8
        from exact8.jit import compiler
        compiled, module = [], compiler._module
        compiler._module = lambda kernel: compiled.append(kernel) or module(kernel)
        print(exact8.dequantize(np.int8([3]), exact8.Quantization(2)).item(), bool(compiled))
    """
    with ThreadPoolExecutor(2) as executor:
        assert {"6.0 True"} <= set(executor.map(run_python, itertools.repeat(source, 2))) <= {"6.0 True", "6.0 False"}
    assert run_python(source) == "6.0 False"
    assert not list(folder.glob("*.tmp"))


def test_a_kernel_that_calls_a_library_is_refused(folder):
    with pytest.raises(RuntimeError, match="sinf"):
        jit.address(Sine())
    assert not folder.exists()
