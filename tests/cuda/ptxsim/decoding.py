"""Turns an instruction into a step: a function that runs it for a cohort. All that the text decides is decided here."""

import re

import numpy as np

from ptxsim.fault import Fault
from ptxsim.values import POISON, as_bits, reader

DECODERS = {}


def decodes(*opcodes, modifiers=""):
    """Registers a decoder for the opcodes that start so. Any further modifier must match one of the given patterns."""

    def register(decoder):
        DECODERS.update(dict.fromkeys(opcodes, (decoder, re.compile("|".join(modifiers.split())))))
        return decoder

    return register


def decode(instruction):
    words = [instruction.name, *instruction.modifiers]
    for length in range(len(words), 0, -1):
        decoder, known = DECODERS.get(".".join(words[:length]), (None, None))
        if decoder and all(map(known.fullmatch, words[length:])):
            step = decoder(instruction)
            return _guarded(step, instruction) if instruction.guard else step
    raise Fault("the simulator does not know this instruction")


def do_nothing(_):
    """Stands in for an instruction that affects only timing."""


def _guarded(step, instruction):
    read_guard, outputs = reader(instruction.guard, "pred"), instruction.outputs

    def guarded_step(cohort):
        registers, active = cohort.registers, cohort.active
        guard = read_guard(registers)
        num_true = np.count_nonzero(guard)
        if num_true == guard.size:
            step(cohort)
        elif num_true:
            before = [registers.get(output, POISON[output.bits]) for output in outputs]
            cohort.active = guard if active is None else guard & active
            step(cohort)
            cohort.active = active
            for output, old in zip(outputs, before, strict=True):
                registers[output] = np.where(guard, as_bits(registers[output]), as_bits(old))

    return guarded_step
