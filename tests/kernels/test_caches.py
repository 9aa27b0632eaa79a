"""A cache that is damaged, unreadable or full costs only time, and is whole again for the next start."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from numba import types

import tokenloom as tl
from tokenloom.kernels.cpu import compiled_cache
from tokenloom.kernels.cpu.jit import compile_c_function
from tokenloom.storage.disk_cache import read_entry, write_entry

from helpers import request, run


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a flipped bit": flip_a_bit,
    "unreadable": lambda path: (path.unlink(), path.symlink_to(path)),
}
any_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def fill_disk(monkeypatch):
    def write_a_part(path, content, real=Path.write_bytes):
        real(path, content[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_a_part)


def double(number):
    return 2 * number


def is_loaded_from_cache():
    compiled = compile_c_function(double, types.int64(types.int64))
    assert compiled.ctypes(21) == 42
    return compiled.cache_hits == 1


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


@any_damage
def test_a_damaged_kernel_is_compiled_again_and_mended(kernels, damage):
    assert not is_loaded_from_cache()
    damage(*kernels.iterdir())
    assert not is_loaded_from_cache() and is_loaded_from_cache()


def test_kernels_run_without_the_cache_while_its_disk_is_full(kernels, monkeypatch):
    with monkeypatch.context() as patch:
        fill_disk(patch)
        assert not is_loaded_from_cache() and not list(kernels.iterdir())
    assert not is_loaded_from_cache() and is_loaded_from_cache()


def test_kernels_run_without_a_cache_whose_folder_cannot_be_made(kernels):
    kernels.write_text("A file")
    assert not is_loaded_from_cache()


def test_no_entry_passes_for_another(tmp_path):
    write_entry(tmp_path / "one", b"content")
    shutil.copy(tmp_path / "one", tmp_path / "two")
    assert (read_entry(tmp_path / "one"), read_entry(tmp_path / "two")) == (b"content", None)


@pytest.mark.slow
def test_a_fork_server_starts_its_ranks_from_a_damaged_cache_and_they_mend_it(tiny, executor, tmp_path, monkeypatch):
    expected = run(executor, request([1, 2])).log_probs
    kernels = shutil.copytree(compiled_cache.folder(), tmp_path / "kernels" / compiled_cache.folder().name)
    damaged = [*kernels.glob("_work-*"), *kernels.glob("*norm*")]
    for path in damaged:
        path.write_bytes(b"")
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    with tl.Executor(tiny) as started:
        assert run(started, request([1, 2])).log_probs == expected
    assert sum(read_entry(path) is not None for path in damaged) >= 2


@pytest.fixture
def compile_for_gpu(tmp_path, monkeypatch):
    """Returns a function that has Triton compile a small kernel, and returns it and whether it came from the cache."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from tokenloom.kernels.cuda.compiled_cache import DisposableCache

    @triton.jit
    def nothing(unused):
        pass

    def compile_for_gpu():
        source = triton.compiler.ASTSource(nothing, {"unused": "i32"})
        return triton.compile(source, target=GPUTarget("cuda", 80, 32)).kernel, hits.pop()

    hits = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.manager_class = DisposableCache
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        yield compile_for_gpu


@pytest.mark.slow
@any_damage
def test_triton_compiles_again_whichever_of_its_files_is_damaged(compile_for_gpu, tmp_path, damage):
    kernel, _ = compile_for_gpu()
    for name in "nothing.cubin", "nothing.json", "__grp__nothing.json", "nothing.cubin.sha256":
        damage(*tmp_path.glob(f"triton/*/{name}"))
        assert [compile_for_gpu(), compile_for_gpu()] == [(kernel, False), (kernel, True)]


@pytest.mark.slow
def test_triton_compiles_into_a_temporary_folder_if_its_cache_cannot_be_written(compile_for_gpu, tmp_path):
    (tmp_path / "triton").write_text("A file")
    kernel, is_cached = compile_for_gpu()
    assert kernel and not is_cached
