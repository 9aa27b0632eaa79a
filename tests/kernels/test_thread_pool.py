"""The table of operations that the CPU's thread pool runs."""

from typing import NamedTuple

import pytest

from tokenloom.kernels.cpu import norm
from tokenloom.kernels.cpu.thread_pool import FRAME, MAX_ARGUMENTS, ROW, Operation, Program


def operation_with(num_arguments):
    arguments = NamedTuple("Wide", [(f"field_{i}", int) for i in range(num_arguments)])
    return Operation(norm._add_norm, 1, arguments(*range(num_arguments)))


def test_a_row_holds_its_last_argument_and_refuses_one_more():
    table = Program([operation_with(MAX_ARGUMENTS)] * 2).table
    assert table[FRAME:ROW] == table[ROW + FRAME :] == list(range(MAX_ARGUMENTS))
    with pytest.raises(ValueError, match=f"Wide has {MAX_ARGUMENTS + 1} arguments, but a row holds {MAX_ARGUMENTS}"):
        Program([operation_with(MAX_ARGUMENTS + 1), operation_with(1)])
