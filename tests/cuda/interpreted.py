"""Runs the named checks of `twins` in Triton's interpreter, and prints the CUDA kernels that they launch.

It is a program because `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import json
import sys

import torch
from triton.runtime.interpreter import InterpretedFunction

from tokenloom.kernels.cuda.backend import CudaKernels

import twins


def main():
    launched, run = set(), InterpretedFunction.run

    def note_and_run(kernel, *args, **kwargs):
        launched.add(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    InterpretedFunction.run = note_and_run
    for name in sys.argv[1:]:
        print(name, file=sys.stderr)
        torch.manual_seed(0)
        twins.CHECKS[name](CudaKernels(torch.device("cpu"), torch.float32))
    print(json.dumps(sorted(launched)))


if __name__ == "__main__":
    main()
