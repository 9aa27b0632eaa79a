"""Runs the named checks of the twins in Triton's interpreter, and prints the CUDA kernels that they launch.

It is a program because `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import json
import sys

import torch
from quantized_twins import ON_FP8_UNITS, WIDENED, WITH_FP8
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tokenloom.kernels.cuda.backend import CudaKernels

import twin_cases
from ptxsim.values import E4M3_VALUES, to_e4m3


def dot_in_one_order(_builder, a, b, total, *_precision):
    """Stands in for `tl.dot`. The interpreter's uses BLAS, which on AVX2 rounds a sum by its place in the tile."""
    left, right = (E4M3_VALUES[x.data] if x.dtype.is_fp8() else x.data for x in (a, b))
    products = left[..., None].astype(total.data.dtype) * right[..., None, :, :]  # [rows, depth, columns]
    return TensorHandle(products.sum(-2, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def to_nearest(builder, x, dtype, rounding, real=InterpreterBuilder.create_fp_to_fp):
    """Stands in for the interpreter's conversion to FP8, which rounds ties up and can lose a carry."""
    return TensorHandle(to_e4m3(x.data), dtype.scalar) if dtype.scalar.is_fp8() else real(builder, x, dtype, rounding)


def main():
    launched, run = set(), InterpretedFunction.run

    def note_and_run(kernel, *args, **kwargs):
        launched.add(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    InterpretedFunction.run, InterpreterBuilder.create_dot = note_and_run, dot_in_one_order
    InterpreterBuilder.create_fp_to_fp = to_nearest
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        torch.manual_seed(0)
        options = WITH_FP8 if name in ON_FP8_UNITS else {}
        (twin_cases.CHECKS | WIDENED | ON_FP8_UNITS)[name](CudaKernels(torch.device("cpu"), torch.float32, **options))
    print(json.dumps(sorted(launched)))


if __name__ == "__main__":
    main()
