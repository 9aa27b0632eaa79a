"""The instructions in which threads meet: barriers, and exchanges within a warp."""

import numpy as np

from ptxsim.arithmetic import INTEGER
from ptxsim.cohorts import EPOCH, WARP_SIZE
from ptxsim.decoding import decodes, do_nothing
from ptxsim.fault import Fault
from ptxsim.values import reader

LANES = np.arange(WARP_SIZE)


@decodes("bar.sync", "barrier.sync", modifiers="aligned")
def barrier(instruction):
    """Counts a barrier for the race detector. The threads are in step already."""
    if instruction.operands != [0]:
        raise NotImplementedError

    def step(cohort):
        cohort.registers[EPOCH] = cohort.registers[EPOCH] + 1

    return step


@decodes("bar.warp.sync", "fence.proxy.async", modifiers="shared::cta")
def ordered_already(_):
    return do_nothing


@decodes("shfl.sync", modifiers="bfly idx up down")
def shuffle(instruction):
    (output, value, lane, clamp, _), mode = instruction.operands, instruction.modifiers[1]
    read_value, read_lane = reader(value, "b32"), reader(lane, "s32")
    if clamp != (0 if mode == "up" else 31):  # any other divides the warp into segments
        raise NotImplementedError

    def step(cohort):
        registers, thread = cohort.registers, np.arange(cohort.shape[1])
        value, given, own = read_value(registers), read_lane(registers) & 31, thread & 31
        if value.shape[1] > 1:
            source = own ^ given if mode == "bfly" else given if mode == "idx" else own + given * (1, -1)[mode == "up"]
            source = np.where((source >= 0) & (source < WARP_SIZE), thread - own + source, thread)
            value = value[:, source[0]] if len(source) == 1 else np.take_along_axis(cohort.spread(value), source, 1)
        registers[output] = value

    return step


@decodes("redux.sync", modifiers="add min max and or xor")
def reduce(instruction):
    function = INTEGER[instruction.modifiers[1]]
    return _over_warps(lambda x: function.reduce(x, axis=2, dtype=x.dtype), instruction, instruction.types[0])


@decodes("vote.sync", modifiers="all any ballot")
def vote(instruction):
    tally = {
        "all": lambda votes: votes.all(2),
        "any": lambda votes: votes.any(2),
        "ballot": lambda votes: (votes << LANES).sum(2).astype(np.uint32),
    }
    return _over_warps(tally[instruction.modifiers[1]], instruction, "pred")


def _over_warps(function, instruction, type_name):
    """Applies a function of [programs, warps, lanes], and gives every lane its warp's result."""
    output, value, members = instruction.operands
    read, read_members = reader(value, type_name), reader(members, "s32")

    def step(cohort):
        if (read_members(cohort.registers) != -1).any():
            raise Fault("the simulator reduces over whole warps only")
        by_warp = cohort.spread(read(cohort.registers)).reshape(cohort.shape[0], -1, WARP_SIZE)
        cohort.registers[output] = function(by_warp).repeat(WARP_SIZE, axis=1)

    return step
