"""Host tensors in their own memory mappings, so that pages come when written and go when freed, unlike malloc's."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

CACHE_LINE_BYTES = 64


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype = torch.float32, *, huge_pages: bool = False) -> Tensor:
    """Returns zeros that take memory page by page as they are written."""
    if 0 in shape:  # a mapping cannot be empty
        return torch.zeros(shape, dtype=dtype)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux has this advice, and not every build of it
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Arena:
    """Allocates tensors end to end, so that they fill huge pages and a prefetch runs on into the next tensor.

    A chunk of memory is freed when the last tensor in it is.
    """

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes, self._rest = chunk_bytes, torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := math.prod(shape) * dtype.itemsize) > len(self._rest):
            self._rest = lazy_zeros((max(size, self._chunk_bytes),), torch.uint8, huge_pages=True)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE_BYTES :]
        return taken.view(dtype).view(shape)
