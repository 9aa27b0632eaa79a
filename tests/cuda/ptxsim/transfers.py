"""The instructions that reach memory: loads, stores, copies, atomics and prefetches."""

import numpy as np

from ptxsim.arithmetic import INTEGER
from ptxsim.cohorts import MAY_ACCESS
from ptxsim.decoding import decodes, do_nothing
from ptxsim.fault import Fault
from ptxsim.memory import ITEMS, Kind
from ptxsim.parsing import Address, bits_of
from ptxsim.values import HALVES, dtype_of, fitted, reader, stack

HINTS = r"ca cg cs lu cv wb wt nc volatile L[12]::\w+"  # they change speed, and nothing else
ORDERINGS = "relaxed acquire release acq_rel gpu sys"
ATOMICS = {name: INTEGER[name] for name in ("add", "min", "max", "and", "or", "xor")} | {
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


def address_reader(operand, is_global=True):
    read_base, offset = reader(operand.base, "s64" if is_global else "s32"), operand.offset
    return (lambda registers: read_base(registers) + offset) if offset else read_base


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


@decodes("ld.param")
def load_parameter(instruction):
    output, (parameter, offset) = instruction.operands
    read = reader(parameter, instruction.types[0])
    if offset:
        raise NotImplementedError

    def step(cohort):
        cohort.registers[output] = fitted(read(cohort.registers), output)

    return step


@decodes("ld.global", "ld.volatile.global", "ld.shared", modifiers=f"v[24] {HINTS} {ORDERINGS}")
def load(instruction):
    (type_name,), outputs, is_global = instruction.types, instruction.outputs, "global" in instruction.modifiers
    dtype = dtype_of(type_name if type_name[0] == "s" else f"b{bits_of(type_name)}")
    read_address, size = address_reader(instruction.operands[1], is_global), dtype.itemsize * len(outputs)
    kind = Kind.ATOMIC if {"relaxed", "acquire"} & {*instruction.modifiers} else Kind.READ

    def step(cohort):
        address = read_address(cohort.registers)
        if is_global:
            items = cohort.global_memory.load(cohort, instruction, address, size, cohort.active, kind)
        else:
            items = cohort.shared_memory.load(cohort, address, size, cohort.active)
        parts = items[..., None].view(dtype)
        for i, output in enumerate(outputs):
            cohort.registers[output] = fitted(parts[..., i], output)

    return step


@decodes("st.global", "st.shared", "st.shared::cta", modifiers=f"v[24] {HINTS}")
def store(instruction):
    bits, is_global = bits_of(instruction.types[0]), "global" in instruction.modifiers
    read_address = address_reader(instruction.operands[0], is_global)
    reads = [reader(each, f"b{bits}") for each in _as_list(instruction.operands[1])]
    item = ITEMS[bits // 8 * len(reads)]

    def step(cohort):
        address = read_address(cohort.registers)
        values = stack([read(cohort.registers) for read in reads]).view(item)[..., 0]
        if is_global:
            cohort.global_memory.store(cohort, instruction, address, values)
        else:
            cohort.shared_memory.store(cohort, address, values, cohort.active)

    return step


@decodes("cp.async", modifiers=f"shared global {HINTS}")
def copy_to_shared(instruction):
    """A thread that is told to read no bytes writes zeros, which is how a masked load is copied."""
    target, source, size, *rest = instruction.operands
    read_target, read_source = address_reader(target, is_global=False), address_reader(source)
    read_count = reader(rest[0] if len(rest) > ("L2::cache_hint" in instruction.modifiers) else size, "u32")

    def step(cohort):
        registers = cohort.registers
        count = read_count(registers)
        reads = count == size
        if (count != size * reads).any():
            raise Fault("the simulator cannot copy part of an item")
        reads = reads if cohort.active is None else reads & cohort.active
        values = cohort.global_memory.load(
            cohort, instruction, read_source(registers), size, None if reads.all() else reads
        )
        cohort.shared_memory.store(cohort, read_target(registers), values, cohort.active)

    return step


@decodes("atom", "red", modifiers=" ".join(["global", ORDERINGS, *ATOMICS]))
def atomic(instruction):
    (type_name,), outputs = instruction.types, instruction.outputs
    if type_name in HALVES:
        raise NotImplementedError
    address, *operands = instruction.operands[len(outputs) :]
    read_address, reads = address_reader(address), [reader(*_as_list(each), type_name) for each in operands]
    function = next(ATOMICS[each] for each in instruction.modifiers if each in ATOMICS)

    def step(cohort):
        registers = cohort.registers
        given = [read(registers) for read in reads]
        found = cohort.global_memory.update(cohort, instruction, read_address(registers), function, given)
        registers.update(dict.fromkeys(outputs, found))

    return step


@decodes("prefetch.global", "cp.async.bulk.prefetch.L2.global", modifiers=r"L[12](::\w+)?")
def prefetch(instruction):
    """Reads nothing, so it may come before the wait and cannot race."""
    is_bulk = "bulk" in instruction.modifiers
    read_address = address_reader(next(each for each in instruction.operands if isinstance(each, Address)))
    read_size = reader(instruction.operands[1] if is_bulk else 1, "u32")

    def step(cohort):
        address, size = read_address(cohort.registers), read_size(cohort.registers)
        cohort.global_memory.prefetch(cohort, address, size, alignment=16 if is_bulk else 1)

    return step


@decodes("griddepcontrol.wait")
def wait_for_the_kernel_before(_):
    def step(cohort):
        has_waited = np.ones((1, 1), bool) if cohort.active is None else cohort.active
        cohort.registers[MAY_ACCESS] = cohort.registers[MAY_ACCESS] | has_waited

    return step


@decodes("griddepcontrol.launch_dependents", "cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
@decodes("createpolicy.fractional", modifiers=HINTS)
def matters_only_in_time(_):
    return do_nothing
