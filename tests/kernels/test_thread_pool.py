"""The table of operations that the CPU's thread pool runs."""

import threading
import time
from functools import partial
from typing import NamedTuple

import psutil
import pytest
import torch

from tokenloom.kernels.cpu import norm
from tokenloom.kernels.cpu.backend import CpuKernels
from tokenloom.kernels.cpu.thread_pool import FRAME, MAX_ARGUMENTS, ROW, Operation, Program

from helpers import wait_until


def operation_with(num_arguments):
    arguments = NamedTuple("Wide", [(f"field_{i}", int) for i in range(num_arguments)])
    return Operation(norm._add_norm, 1, arguments(*range(num_arguments)))


def test_a_row_holds_its_last_argument_and_refuses_one_more():
    table = Program([operation_with(MAX_ARGUMENTS)] * 2).table
    assert table[FRAME:ROW] == table[ROW + FRAME :] == list(range(MAX_ARGUMENTS))
    with pytest.raises(ValueError, match=f"Wide has {MAX_ARGUMENTS + 1} arguments, but a row holds {MAX_ARGUMENTS}"):
        Program([operation_with(MAX_ARGUMENTS + 1), operation_with(1)])


def test_lingering_threads_run_every_piece_of_short_programs_and_then_sleep():
    kernels, x = CpuKernels(3, lingers=True), torch.ones(100, 5)
    double, halve = (kernels.capture(partial(kernels.scale, x, torch.full((1, 1), factor))) for factor in (2.0, 0.5))
    for _ in range(300):
        double()
        halve()
    double()
    assert x.unique().tolist() == [2.0]

    def pool_time_s():
        ids = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("kernels-")}
        return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ids)

    def has_slept():
        before = pool_time_s()
        time.sleep(0.2)
        return pool_time_s() == before

    wait_until(has_slept)
