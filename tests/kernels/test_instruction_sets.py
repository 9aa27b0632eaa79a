"""The CPU kernels as other CPUs get them: run where this one has their instructions, and otherwise compiled."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tokenloom.kernels.cpu.simd import CPU_NAME, LANES

from selection import exhaustive_except

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TESTS = {"twins": [HERE / "test_twins.py"], "grids": [HERE / "test_grids.py", "-m", "not slow"]}
X86, AVX2 = "x86_64-unknown-linux-gnu", "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"


def run(arguments, **env):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows an x86 CPU")
@pytest.mark.parametrize("tests", exhaustive_except(TESTS, "twins"))
@pytest.mark.parametrize("name", ["AVX2", "Zen 3", "NEON"])
def test_narrower_instruction_sets(name, tests, tmp_path):
    if name == "AVX2" and LANES <= 8 and not CPU_NAME.startswith("znver"):
        pytest.skip("this CPU is like that already")
    if name == "Zen 3" and CPU_NAME not in ("znver4", "znver5"):
        pytest.skip("only a later Zen has all its instructions")
    run(
        [*([HERE / "as_neon.py"] if name == "NEON" else ["-m", "pytest", "-qx"]), *TESTS[tests]],
        NUMBA_CPU_NAME="znver3" if name == "Zen 3" else "x86-64",
        NUMBA_CPU_FEATURES=AVX2.replace("+avx2", "-avx2") if name == "NEON" else AVX2,
        TOKENLOOM_CACHE=str(tmp_path),
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="narrows an x86 CPU")
def test_a_cpu_without_f16c_reads_every_float16(tmp_path):
    program = """if True:
        import torch
        from tokenloom.kernels.cpu.backend import CpuKernels
        from tokenloom.kernels.formats import StoredMatrix

        kernels, out = CpuKernels(1), torch.empty(1, 2**16)
        every = torch.arange(2**16).to(torch.int16).view(torch.float16)[None]
        kernels.embed(torch.zeros(1, dtype=torch.int32), kernels.pack(StoredMatrix.from_floats(every)), range(1), out)
        torch.testing.assert_close(out, every.float(), atol=0, rtol=0, equal_nan=True)
    """
    run(["-c", program], NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="+ssse3,+sse4.2", TOKENLOOM_CACHE=str(tmp_path))


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instructions"),
    [
        (X86, "haswell", AVX2, [r"vpmaddubsw.*ymm", r"vpshufb.*ymm"]),
        (X86, "alderlake", f"{AVX2},+avxvnni", [r"\{vex\}\s+vpdpbusd.*ymm"]),
        (X86, "skylake-avx512", AVX512, [r"vpmaddubsw.*zmm", r"vpshufb.*zmm"]),
        (X86, "znver4", f"{AVX512},+avx512vnni,+avx512bf16", [r"vpdpbusd.*zmm", r"vdpbf16ps.*zmm"]),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod", [r"sdot\s+v\d+\.4s", r"tbl\s+v\d+\.16b"]),
    ],
    ids=["AVX2", "AVX-VNNI", "AVX-512", "VNNI and BF16", "NEON"],
)
def test_the_inner_loops_compile_to_each_cpus_own_instructions(triple, cpu, features, instructions):
    assembly = run([HERE / "compile_for.py", triple, cpu, features], PYTHONPATH=os.pathsep.join(sys.path))
    assert [each for each in instructions if not re.search(each, assembly)] == []
    assert not re.search(r"\s(callq?|bl)\s", assembly), "an operation was left to a library"
