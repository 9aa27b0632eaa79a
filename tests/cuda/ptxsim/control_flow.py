"""Cuts a kernel into basic blocks, and steers cohorts through them."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ptxsim import arithmetic, tensor_cores, transfers, warps  # noqa: F401 (they register their decoders)
from ptxsim.cohorts import EPOCH, MAY_ACCESS
from ptxsim.decoding import decode
from ptxsim.fault import Fault
from ptxsim.values import reader

JUMPS = ("bra", "ret", "exit")
COLLECTIVE = ("bar", "barrier", "shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma")
MAX_BLOCK_LENGTH = 128  # dead registers are freed between blocks, which keeps the live ones in the CPU's cache
MAX_BLOCKS_RUN = 10**6


@dataclass(eq=False)
class Block:
    """Instructions that run straight through. As a successor, None is the end of the kernel."""

    start: int
    instructions: list
    steps: list = field(default_factory=list)  # (instruction, step), the jump apart
    read_condition: object = None
    if_true: "Block | None" = None
    if_false: "Block | None" = None
    needs_all_threads: bool = False
    live: set = field(default_factory=lambda: {EPOCH, MAY_ACCESS})  # on entry
    dead: set = field(default_factory=set)  # on leaving


def build_blocks(listing):
    """Returns the first block, from which the others are reached."""
    instructions = listing.instructions
    jumps = {i: each for i, each in enumerate(instructions) if each.name in JUMPS}
    targets = {i: listing.labels[each.operands[0]] for i, each in jumps.items() if each.name == "bra"}
    bounds = {*range(0, len(instructions), MAX_BLOCK_LENGTH), *targets.values(), *(i + 1 for i in jumps)}
    blocks = {a: Block(a, instructions[a:b]) for a, b in pairwise(sorted(bounds | {len(instructions)}))}
    for block in blocks.values():
        last = block.start + len(block.instructions) - 1
        block.if_true = block.if_false = blocks.get(last + 1)
        if last in jumps:
            block.if_true = blocks.get(targets.get(last))
            if jumps[last].guard:
                block.read_condition = reader(jumps[last].guard, "pred")
            else:
                block.if_false = block.if_true
        block.steps = [(each, _decoded(each)) for each in block.instructions if each.name not in JUMPS]
        block.needs_all_threads = any(each.name in COLLECTIVE for each in block.instructions)
    _find_live_registers(list(blocks.values()))
    return blocks[0]


def _decoded(instruction):
    try:
        return decode(instruction)
    except NotImplementedError:
        raise Fault(f"the simulator does not know this form, at {instruction}") from None
    except Fault as fault:
        raise Fault(f"{fault}, at {instruction}") from None


def _find_live_registers(blocks):
    """A register is live if some path reads it before writing it. Only those are copied when cohorts part or merge."""
    written = {block: set() for block in blocks}
    for block in blocks:
        for instruction in block.instructions:
            block.live.update(each for each in instruction.inputs if each not in written[block])
            written[block].update(instruction.outputs)

    has_grown = True
    while has_grown:
        has_grown = False
        for block in reversed(blocks):
            needed_later = set().union(*(each.live for each in (block.if_true, block.if_false) if each))
            has_grown |= not needed_later - written[block] <= block.live
            block.live |= needed_later - written[block]
            block.dead = (block.live | written[block]) - needed_later


def run(first_block, cohort):
    """Runs a cohort to the kernel's end. Whoever is furthest behind goes next, so that those who parted meet again."""
    waiting = {first_block: cohort}

    def send(cohort, block):
        if cohort and block:
            waiting[block] = waiting[block].merge(cohort, block.live) if block in waiting else cohort

    for _ in range(MAX_BLOCKS_RUN):
        if not waiting:
            return
        ready = [block for block, cohort in waiting.items() if cohort.active is None or not block.needs_all_threads]
        if not ready:
            raise Fault(f"only some threads of a program reach {next(iter(waiting)).instructions[0]}")
        block = min(ready, key=lambda each: each.start)
        cohort = waiting.pop(block)
        _run_steps(block, cohort)

        condition = block.read_condition(cohort.registers) if block.read_condition else True
        for register in block.dead:
            cohort.registers.pop(register, None)
        if (num_true := np.count_nonzero(condition)) in (0, np.size(condition)):
            send(cohort, block.if_true if num_true else block.if_false)
        else:
            for chosen, successor in (condition, block.if_true), (~condition, block.if_false):
                send(successor and cohort.part(chosen, successor.live), successor)
    raise Fault(f"it does not end, and is at {block.instructions[0]}")


def _run_steps(block, cohort):
    for instruction, step in block.steps:
        try:
            step(cohort)
        except Fault as fault:
            raise Fault(f"{fault}, at {instruction}") from None
