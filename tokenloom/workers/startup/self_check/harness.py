"""What every trial of a kernel needs: the back end and its twin, random values, and a way to compare results."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.transfer import upload

# The largest error allowed in a row, relative to its norm. Rounding alone stays under a third of this.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float8_e4m3fn: 0.2}


class MismatchError(Exception):
    """Raised when a kernel's result differs from its twin's. The message reads on from "the kernel NAME"."""


class Trial(Protocol):
    """One comparison of a kernel with its twin.

    A trial is a frozen dataclass, so equal ones run only once, and its `repr` identifies it in a `PassRecord`.
    """

    @property
    def kernel(self) -> str:
        """The kernel's name, for error messages."""

    def run(self, harness: "Harness") -> None:
        """Raises `MismatchError` if the kernel and its twin disagree."""


class Harness:
    """Holds the back end under test and its twin, which computes in float32 on the same device."""

    def __init__(self, kernels: Kernels, *, is_invariant: bool, rounds_to_fp8: bool = False) -> None:
        self.kernels, self.device, self.is_invariant = kernels, kernels.device, is_invariant
        self.rounds_to_fp8 = rounds_to_fp8  # the inputs of FP8 weights, which the twin does not
        self.twin: Kernels = ReferenceKernels(kernels.device)
        self.generator = torch.Generator(kernels.device).manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(0, scale, generator=self.generator)

    def ints(self, values: ArrayLike) -> Tensor:
        return upload(values, self.device, np.int32)

    def expect_close(self, actual: Tensor, expected: Tensor, situation: str, dtype: torch.dtype | None = None) -> None:
        """Compares to the tolerance of `dtype`, the narrowest type involved. By default it is the activations'."""
        tolerance = tolerance_of(dtype or self.kernels.dtype)
        if not (error := relative_error(actual, expected)) <= tolerance:
            raise MismatchError(
                f"differs from its torch twin {situation}: a row is off by {error:.2g} of its norm, "
                f"and the limit is {tolerance:.2g}"
            )

    def expect_equal(self, actual: Tensor, expected: Tensor, situation: str) -> None:
        if not torch.equal(actual, expected):
            raise MismatchError(f"differs from its torch twin {situation}")

    def expect_invariant(self, these: Tensor, those: Tensor, situations: str) -> None:
        """Requires two of the kernel's own results to have the same bits, if it is meant to be batch invariant."""
        if self.is_invariant and not torch.equal(these, those):
            raise MismatchError(f"is not batch invariant: a row has other bits {situations}")

    def compare_rows(
        self, row_counts: Sequence[int], run: Callable[[Kernels, slice], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """Compares `run` on the last rows of its input, for each count. Returns the result for the largest count."""
        most = max(row_counts)
        whole, expected = run(self.kernels, slice(0, most)), run(self.twin, slice(0, most))
        self.expect_close(whole, expected, f"on {most} row(s)", dtype)
        for count in sorted(set(row_counts) - {most}):
            part = run(self.kernels, rows := slice(most - count, most))
            self.expect_close(part, expected[rows], f"on {count} row(s)", dtype)
            self.expect_invariant(part, whole[rows], f"among {count} than among {most}")
        return whole


def given(kernels: Kernels, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copies values into an activation buffer of this back end."""
    return kernels.activations(len(values), values.shape[1], dtype).copy_(values)


def unwritten(kernels: Kernels, num_rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an activation buffer full of NaN, so that any element that a kernel leaves out will show."""
    return kernels.activations(num_rows, width, dtype).fill_(torch.nan)


def tolerance_of(dtype: torch.dtype) -> float:
    """Returns a type's tolerance. Float32 gets float16's if torch has been set to multiply it as TF32."""
    is_coarse = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return TOLERANCES[torch.float16 if is_coarse else dtype]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest relative error of a row, or NaN. A small row is measured against the mean norm."""
    norms = expected.float().norm(dim=1)
    errors = (actual.float() - expected).norm(dim=1)
    return float((errors / norms.maximum(norms.mean()).clamp(min=1e-30)).max())
