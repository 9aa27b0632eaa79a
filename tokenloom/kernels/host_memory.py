"""Host tensors backed by their own mappings, so that the kernel decides when pages exist, not malloc."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype = torch.float32, *, huge_pages: bool = False) -> Tensor:
    """Zeros that take memory page by page as they are written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux has this advice, and not every build of it
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
