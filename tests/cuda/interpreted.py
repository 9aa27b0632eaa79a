"""Runs the named checks of `twins` in Triton's interpreter, and prints the CUDA kernels that they launch.

It is a program because `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import json
import sys

import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tokenloom.kernels.cuda.backend import CudaKernels

import twins


def dot_in_one_order(_builder, a, b, total, *_precision):
    """Stands in for `tl.dot`. The interpreter's uses BLAS, which on AVX2 rounds a sum by its place in the tile."""
    products = a.data[..., None].astype(total.data.dtype) * b.data[..., None, :, :]  # [rows, depth, columns]
    return TensorHandle(products.sum(-2, dtype=total.data.dtype) + total.data, total.dtype.scalar)


def main():
    launched, run = set(), InterpretedFunction.run

    def note_and_run(kernel, *args, **kwargs):
        launched.add(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    InterpretedFunction.run, InterpreterBuilder.create_dot = note_and_run, dot_in_one_order
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        torch.manual_seed(0)
        twins.CHECKS[name](CudaKernels(torch.device("cpu"), torch.float32))
    print(json.dumps(sorted(launched)))


if __name__ == "__main__":
    main()
