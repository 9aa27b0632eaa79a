"""Prints the assembly of the inner loops for a CPU that need not be this one: `compile_for.py TRIPLE CPU FEATURES`."""

import sys
from functools import partial
from unittest import mock

from llvmlite import binding, ir
from numba.core.codegen import JITCPUCodegen

triple, cpu, features = sys.argv[1:]
with mock.patch.object(JITCPUCodegen, "magic_tuple", lambda _: (triple, cpu, features)):
    from tokenloom.kernels.cpu import grid_tile, tile
    from tokenloom.kernels.cpu.grid_reading import StepReader
    from tokenloom.kernels.grids import FP8

from random_grids import LAYOUTS

LONG, FLOATS, BYTES = ir.IntType(64), ir.FloatType().as_pointer(), ir.IntType(8).as_pointer()
module = ir.Module()


def define(kinds, emit):
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), module.get_unique_name("loop"))
    emit(builder := ir.IRBuilder(function.append_basic_block()), list(function.args))
    builder.ret_void()


def grid_step(grid, scaling, builder, args):
    reader, rows = StepReader(builder, grid, scaling, args[:6]), grid_tile.Rows(*args[6:])
    if grid == FP8:
        grid_tile.emit_float_step(reader, rows)
    else:
        grid_tile.emit_integer_step(reader, rows, grid_tile.span_of(grid, scaling))


def bfloat16_tile(builder, args):
    walk = ir.ArrayType(LONG, 2)([tile.PANEL, 0])
    tile.emit_tile(builder, tile.BFLOAT16_DOT, tile.TILE_ROWS, [*args, ir.IntType(1)(0), walk])


for name in "Q4_K", "Q6_K", "Q8_0", "NVFP4", "FP8 blocks":
    define([BYTES, LONG, BYTES, *[LONG] * 4, FLOATS, FLOATS, LONG], partial(grid_step, *LAYOUTS[name]))
define([FLOATS, LONG, FLOATS, LONG, FLOATS, FLOATS, LONG], bfloat16_tile)

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
parsed = binding.parse_assembly(str(module))
parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
parsed.verify()
passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
passes.getModulePassManager().run(parsed, passes)
print(machine.emit_assembly(parsed))
