"""Runs the PTX that Triton compiles for a GPU, on CPU tensors.

    ptxsim.install()  # before anything imports Triton
    with ptxsim.record() as launches:
        kernel[grid](x, out)
    launches[0].bytes_read(x)  # by program

A launch raises `Fault` for an access that is out of bounds or misaligned, for a race in global memory, for an access
before a dependent launch has waited, and for an instruction that is not known here. Registers and shared memory start
with every bit set, which is NaN in every float type. Programs run in another order each time.

It says nothing of speed, or of races in shared memory, which is the compiler's to manage. Asynchronous instructions
finish at once, and approximate ones are as exact as NumPy.

From the bottom up:

    parsing       text to instructions
    values        PTX's types as NumPy's, and operands as arrays
    decoding      an instruction to a function, once; the next four hold the instruction set
    arithmetic    what a thread does alone
    warps         barriers and shuffles
    transfers     loads, stores and atomics
    tensor_cores  mma and wgmma
    cohorts       threads that run together, and how they part and meet
    control_flow  basic blocks, and which cohort runs next
    memory        addresses, bounds and alignment
    races         which accesses nothing puts in order
    launch        one grid, start to finish
    driver        the GPU that Triton sees
"""

from ptxsim.driver import WrongTriton, install, record, switched_to
from ptxsim.fault import Fault

__all__ = ["Fault", "WrongTriton", "install", "record", "switched_to"]
