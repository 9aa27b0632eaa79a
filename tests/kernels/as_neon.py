"""Runs the given tests on kernels shaped as for NEON, then compiles them for it. Needs an empty kernel cache."""

import gc
import re
import sys

import pytest
from llvmlite import binding

from tokenloom.kernels.cpu import simd
from tokenloom.kernels.cpu.jit import Operator

assert simd.LANES == 4
simd.IS_X86, simd.FEATURES, simd.REGISTERS = False, set(), 32
assert not pytest.main(["-qx", *sys.argv[1:]])

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1")
assembly = ""
for operator in [each for each in gc.get_objects() if type(each) is Operator]:
    module = binding.parse_assembly(operator.compiled.inspect_llvm())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    assembly += machine.emit_assembly(module)
assert re.search(r"fmla\s+v\d+\.4s", assembly) and re.search(r"sm(ull|lal)2?\s+v\d+\.4s", assembly)
