"""Keeps Numba's compiled functions in the disk cache.

Numba's own cache raises when its files are damaged or its disk is full, and would run machine code with a flipped bit.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from tokenloom.storage.disk_cache import cache_folder, read_entry, write_entry


@cache
def folder() -> Path:
    """Returns a folder that depends on all kernel sources, since a function's code includes all that it calls."""
    here = Path(__file__).parent
    return cache_folder("kernels", [*here.parent.glob("*.py"), *here.glob("*.py")])


class CompiledCache:
    """Takes the place of Numba's `FunctionCache` for one function, with one entry for each signature and CPU."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Returns the compiled function, or None if it must be compiled."""
        context.refresh()
        entry = read_entry(self._path(signature, context.codegen()))
        return CompileResult._rebuild(context, *pickle.loads(entry)) if entry else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "a kernel holds an address, which no other process could use"
        write_entry(self._path(signature, compiled.codegen), dumps(compiled._reduce()))

    def _path(self, signature: Any, codegen: Any) -> Path:
        body = self._body
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = (
            versions,
            codegen.magic_tuple(),
            body.__module__,
            body.__code__.co_firstlineno,
            body.__qualname__,
            str(signature),
        )
        return folder() / f"{body.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
