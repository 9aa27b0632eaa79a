"""The simulator itself: it computes what a GPU would, and it catches each kind of fault that it claims to."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

import ptxsim

pytestmark = [pytest.mark.simulated, pytest.mark.slow]
HALVES = [torch.bfloat16, torch.float16]
E4M3 = torch.float8_e4m3fn


def zeros(size, dtype=torch.int32):
    return torch.zeros(size, dtype=dtype)


@triton.jit
def _apply(function: tl.constexpr, a, b, out, size: tl.constexpr):
    i = tl.arange(0, size)
    tl.store(out + i, function(tl.load(a + i), tl.load(b + i)))


def apply(function, a, b, dtype=None):
    _apply[(1,)](function, a, b, out := zeros(len(a), dtype or a.dtype), len(a), enable_fp_fusion=False)
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@triton.jit
def _polynomial(a, b):
    return tl.where(a < b, a * b + a, tl.abs(a - b))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_floats_round_as_in_torch(dtype):
    a, b = (torch.randn(2, 1024) * 10 ** torch.randint(-6, 4, (2, 1024)).float()).to(dtype)
    a[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_same(apply(_polynomial, a, b), torch.where(a < b, a * b + a, (a - b).abs()))


@triton.jit
def _first(a, b):
    return a


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_int8_widens(dtype):
    integers = torch.arange(1024).to(torch.int8)
    assert_same(apply(_first, integers, integers, dtype), integers.to(dtype))


def test_every_e4m3_widens():
    codes = torch.arange(1024).to(torch.uint8).view(E4M3)
    assert_same(apply(_first, codes, codes, torch.float16), codes.half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_float_becomes_the_nearest_e4m3_and_saturates(dtype):
    floats = (torch.arange(2048) << 5).to(torch.int16).view(torch.float16).to(dtype)  # with every tie, and infinity
    assert_same(apply(_first, floats, floats, E4M3).float(), floats.clamp(-448, 448).to(E4M3).float())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_float_becomes_an_integer_by_truncation_and_saturates(dtype):
    floats, limits = torch.tensor([2.9, -2.9, 1e30, -torch.inf]), torch.iinfo(dtype)
    assert apply(_first, floats, floats, dtype).tolist() == [2, -2, limits.max, limits.min]


@triton.jit
def _bits_of_difference(a, b):
    return (a - b).to(tl.int32, bitcast=True)


def test_nan_has_the_bits_that_a_gpu_gives_it():
    infinity = torch.tensor([torch.inf])
    assert apply(_bits_of_difference, infinity, infinity, torch.int32).tolist() == [0x7FFFFFFF]


@triton.jit
def _integer_mix(a, b):
    return a // b + a % b + a // 7 + (a >> (b & 15)) + (a << 3 ^ b) + tl.max(a) + tl.cumsum(b)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_and_their_reductions(dtype):
    bound = torch.iinfo(dtype).max // 64
    a, b = torch.randint(-bound, bound, (256,), dtype=dtype), torch.randint(-999, 999, (256,), dtype=dtype) | 1
    quotients = a.div(b, rounding_mode="trunc") + a.fmod(b) + a.div(7, rounding_mode="trunc")
    expected = quotients + (a >> (b & 15)) + (a << 3 ^ b) + a.max() + b.cumsum(0, dtype=dtype)
    assert_same(apply(_integer_mix, a, b), expected)


@triton.jit
def _library_functions(a, b):
    return libdevice.log1p(a) + libdevice.exp(b) + libdevice.tanh(b) + tl.erf(b) + tl.log(a) + tl.rsqrt(a)


def test_library_functions_whose_threads_branch_apart():
    a, b = torch.rand(256) * 5, torch.randn(256) * 2
    a[::7] = torch.inf
    expected = a.log1p() + b.exp() + b.tanh() + b.erf() + a.log() + a.rsqrt()
    torch.testing.assert_close(apply(_library_functions, a, b), expected)


@triton.jit
def _collatz(steps):
    n, count = tl.program_id(0) + 1, 0
    while n != 1:
        if n % 2:
            n = 3 * n + 1
            tl.debug_barrier()  # so that this stays a branch
        else:
            n //= 2
        count += 1
    tl.store(steps + tl.program_id(0), count)


def test_programs_part_and_meet_in_a_while_loop():
    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    _collatz[(200,)](steps := zeros(200))
    assert steps.tolist() == [count(n) for n in range(1, 201)]


@triton.jit
def _product(a, b, out, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, layout: tl.constexpr):
    row, column, i = tl.arange(0, m)[:, None], tl.arange(0, n)[None, :], tl.arange(0, k)
    left = tl.load(a + row + i[None, :] * m if layout == "transposed" else a + row * k + i[None, :])
    right = tl.load(b + column + i[:, None] * n if layout == "transposed" else b + column * k + i[:, None])
    if layout == "registers":  # a result of the tensor cores stays there
        left = tl.dot(left, (i[:, None] == i[None, :]).to(left.dtype)).to(left.dtype)
    tl.store(out + row * n + column, tl.dot(left, right, input_precision="ieee"))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "layout", "instruction"),
    [
        (torch.bfloat16, 16, 32, 64, "plain", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        (torch.float16, 32, 16, 32, "transposed", "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        (torch.bfloat16, 64, 16, 16, "plain", "m64n8k16.f32.bf16"),
        (torch.bfloat16, 64, 16, 32, "transposed", "m64n8k16.f32.bf16"),
        (torch.float16, 64, 16, 32, "transposed", "m64n16k16.f32.f16"),
        (torch.bfloat16, 128, 32, 32, "registers", "m64n32k16.f32.bf16"),
        (torch.float16, 64, 128, 128, "plain", "m64n128k16.f32.f16"),
        (torch.bfloat16, 64, 256, 32, "transposed", "m64n256k16.f32.bf16"),
    ],
    ids=str,
)
def test_tensor_cores_round_once_for_every_16_of_k(dtype, m, n, k, layout, instruction):
    a, b, expected = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype), torch.zeros(m, n)
    for left, right in zip(a.double().split(16, 1), b.double().split(16, 1), strict=True):
        expected = (expected + left @ right.T).float()
    given = (a.T.contiguous(), b.T.contiguous()) if layout == "transposed" else (a, b)
    num_warps = 8 if "m64n8" in instruction else 4  # two warp groups share the 16 columns
    kernel = _product[(1,)](*given, out := torch.empty(m, n), m, n, k, layout, num_warps=num_warps)
    assert instruction in kernel.asm["ptx"]
    assert_same(out, expected)


@pytest.mark.parametrize(("capability", "instruction"), [(90, "m64n16k32.f32.e4m3"), (89, "m16n8k32.row.col.f32.e4m3")])
def test_tensor_cores_round_once_for_every_32_of_k_in_fp8(capability, instruction):
    a, b, expected = (torch.randn(64, 64) * 30).to(E4M3), torch.randn(16, 64).to(E4M3), torch.zeros(64, 16)
    for left, right in zip(a.double().split(32, 1), b.double().split(32, 1), strict=True):
        expected = (expected + left @ right.T).float()
    with ptxsim.switched_to(capability):
        kernel = _product[(1,)](a, b, out := torch.empty(64, 16), 64, 16, 64, "plain")
    assert instruction in kernel.asm["ptx"]
    assert_same(out, expected)


def test_a_float32_product_is_a_chain_of_fused_multiply_adds():
    a, b, expected = torch.randn(16, 16), torch.randn(32, 16), torch.zeros(16, 32)
    for left, right in zip(a.double().T, b.double().T, strict=True):
        expected = (expected + left.outer(right)).float()
    _product[(1,)](a, b, out := torch.empty(16, 32), 16, 32, 16, "plain")
    assert_same(out, expected)


def test_an_ampere_multiplies_to_the_same_bits_without_wgmma():
    a, b, (on_h100, on_ampere) = *torch.randn(2, 64, 64).bfloat16(), torch.empty(2, 64, 64)
    assert "wgmma" in _product[(1,)](a, b, on_h100, 64, 64, 64, "plain").asm["ptx"]
    with ptxsim.switched_to(80):
        assert "wgmma" not in _product[(1,)](a, b, on_ampere, 64, 64, 64, "plain").asm["ptx"]
    assert_same(on_ampere, on_h100)


@triton.jit
def _copy(x, out, size, offset, masks_load: tl.constexpr = True, masks_store: tl.constexpr = True):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    source = tl.multiple_of(x + offset + i, 16)
    values = tl.load(source, i < size if masks_load else None, eviction_policy="evict_first")
    tl.store(out + i, values, i < size if masks_store else None, cache_modifier=".cg")


def test_a_launch_is_recorded_with_the_traffic_of_each_program():
    x, out = torch.randn(1200), torch.empty(1200)
    with ptxsim.record() as launches:
        _copy[(4,)](x, out, 1200, 0)
    (launch,) = launches
    assert torch.equal(out, x) and (launch.name, launch.grid) == ("_copy", (4, 1, 1))
    assert launch.bytes_read(x).ravel().tolist() == launch.bytes_written(out).ravel().tolist() == [2048, 2048, 704, 0]
    assert launch.bytes_read(x[500:600]).ravel().tolist() == [48, 352, 0, 0]
    assert not launch.bytes_written(x).any() and not launch.bytes_read(out).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks_load": False}, r"_copy: a read out of bounds: byte 4800 of `x`, which has 4800.*test_ptxsim.py:\d+"),
        ({"masks_store": False}, "a write out of bounds: byte 4800 of `out`"),
        ({"offset": -4}, "a read out of bounds: byte -16 of `x`"),
        ({"offset": 1}, "a misaligned read: it needs a multiple of 16 bytes"),
    ],
)
def test_a_bad_address_is_a_fault(options, message):
    with pytest.raises(ptxsim.Fault, match=message):
        _copy[(3,)](torch.zeros(1200), torch.zeros(1200), 1200, **{"offset": 0} | options)


def test_a_pointer_that_strays_into_another_argument_is_a_fault():
    x, out = torch.zeros(512), torch.zeros(512)
    with pytest.raises(ptxsim.Fault, match=r"out of bounds: byte -?\d+ of `x`"):
        _copy[(1,)](x, out, 512, (out.data_ptr() - x.data_ptr()) // 4)


@triton.jit
def _gather(table, out, size):
    i = tl.arange(0, 64)
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * 64 + i, tl.load(source + i, i < size, 0.0))


def test_a_pointer_from_a_table_reaches_a_live_tensor_and_no_further():
    rows, out = [torch.randn(33) for _ in range(3)], torch.empty(3, 64)
    table = torch.tensor([row.data_ptr() for row in rows])
    _gather[(3,)](table, out, 33)
    assert torch.equal(out[:, :33], torch.stack(rows))
    with pytest.raises(ptxsim.Fault, match="a read out of bounds"):
        _gather[(3,)](table, out, 34)
    rows.pop()
    with pytest.raises(ptxsim.Fault, match="no tensor is at"):
        _gather[(3,)](table, out, 33)


@triton.jit
def _assemble(out, text: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.inline_asm_elementwise(text, "=r,r", [i], tl.int32, False, 1) + tl.sum(i) * (i < 0))


@pytest.mark.parametrize("text", ["{ .reg .b32 unset; mov.b32 $0, unset; }", "ld.shared.b32 $0, [global_smem];"])
def test_what_was_never_written_has_every_bit_set(text):
    _assemble[(1,)](out := zeros(128), text)
    assert out.tolist() == [-1] * 128


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("brev.b32 $0, $1;", "does not know this instruction, at `brev.b32"),
        ("add.cc.u32 $0, $1, $1;", "does not know this instruction, at `add.cc"),
        ("mov.u32 $0, %clock;", "does not know the operand %clock"),
        ("ld.shared.b32 $0, [global_smem+4096];", r"out of bounds of the \d+ bytes of shared memory"),
        ("ld.shared.b32 $0, [global_smem+2];", "a misaligned access to shared memory"),
        ("{ .reg .pred p; setp.eq.s32 p, $1, 5; @p exit; mov.b32 $0, 0; }", "only some threads of a program reach"),
    ],
)
def test_bad_assembly_is_a_fault(text, message):
    with pytest.raises(ptxsim.Fault, match=message):
        _assemble[(1,)](zeros(128), text)


@triton.jit
def _shift_along(x):
    tl.store(x + tl.program_id(0) + 1, tl.load(x + tl.program_id(0)))


def test_a_race_between_programs_is_a_fault():
    with pytest.raises(ptxsim.Fault, match="a race between programs in `x`"):
        _shift_along[(2,)](zeros(3), num_warps=1)


@triton.jit
def _reverse(x, has_barrier: tl.constexpr):
    i = tl.arange(0, 128)
    values = tl.load(x + i)
    if has_barrier:
        tl.debug_barrier()
    tl.store(x + 127 - i, values)


def test_a_race_between_warps_is_a_fault_and_a_barrier_mends_it():
    _reverse[(1,)](x := torch.arange(128), True)
    assert x.tolist() == list(range(127, -1, -1))
    with pytest.raises(ptxsim.Fault, match="a race between warps in `x`: the read by warp"):
        _reverse[(1,)](x, False)


@triton.jit
def _is_last(counter, count, ordering: tl.constexpr, has_barrier: tl.constexpr):
    if has_barrier:
        tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem=ordering) == count - 1


@triton.jit
def _sum_in_two_rounds(parts, counters, out, ordering: tl.constexpr, has_barrier: tl.constexpr):
    """The last of every ten programs speaks for them, and the last of those sums what all have stored."""
    i, own = tl.arange(0, 128), tl.program_id(0)
    tl.store(parts + own * 128 + i, own + i)
    if _is_last(counters + 1 + own // 10, 10, ordering, has_barrier):
        tl.store(counters + 1 + own // 10, 0)
        if _is_last(counters, tl.num_programs(0) // 10, ordering, True):
            total = tl.zeros((128,), tl.int32)
            for part in range(tl.num_programs(0)):
                total += tl.load(parts + part * 128 + i, cache_modifier=".cg")
            tl.store(out + i, total)
            tl.store(counters, 0)


def test_a_counter_that_releases_and_acquires_orders_the_programs():
    parts, counters, out = zeros((200, 128)), zeros(21), zeros(128)
    _sum_in_two_rounds[(200,)](parts, counters, out, "acq_rel", True)
    assert out.tolist() == [sum(range(200)) + 200 * i for i in range(128)] and not counters.any()


@pytest.mark.parametrize(
    ("ordering", "has_barrier"), [("acq_rel", False), ("relaxed", True), ("release", True), ("acquire", True)]
)
def test_a_counter_with_less_than_that_is_a_race(ordering, has_barrier):
    with pytest.raises(ptxsim.Fault, match="a race between programs in `parts`: the write by"):
        _sum_in_two_rounds[(20,)](zeros((20, 128)), zeros(3), zeros(128), ordering, has_barrier)


@triton.jit
def _append(count, items, peeks: tl.constexpr):
    own = tl.program_id(0) * 64 + tl.arange(0, 64)
    place = tl.atomic_add(count + 0 * own, 1, own % 3 == 0, sem="relaxed")
    tl.store(items + place, own + tl.load(count) if peeks else own, own % 3 == 0)


def test_relaxed_atomics_fill_a_list_in_no_fixed_order():
    lists = zeros((2, 192))
    for items in lists:
        _append[(9,)](zeros(1), items, False)
        assert sorted(items.tolist()) == list(range(0, 576, 3))
    assert not torch.equal(*lists)
    with pytest.raises(ptxsim.Fault, match="a race between programs in `count`"):
        _append[(9,)](zeros(1), lists[0], True, num_warps=1)


@triton.jit
def _dependent(x, out, start, num_bytes, early: tl.constexpr):
    bulk: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(bulk, "=r,l,r", [x + start, num_bytes], tl.int32, False, 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [x + start], tl.int32, False, 1)
    value = tl.load(x) if early == "read" else 1.0
    if early == "write":
        tl.store(out, 0.0)
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()
    tl.store(out, value + tl.load(x))


def test_a_dependent_launch_may_only_prefetch_before_it_waits():
    x, out = torch.ones(64), torch.zeros(1)
    _dependent[(1,)](x, out, 4, 240, None, launch_pdl=True)
    assert out == 2
    for early in "read", "write":
        _dependent[(1,)](x, out, 4, 240, early)
        with pytest.raises(ptxsim.Fault, match=f"a {early} before griddepcontrol.wait"):
            _dependent[(1,)](x, out, 4, 240, early, launch_pdl=True)


@pytest.mark.parametrize(
    ("start", "num_bytes", "message"),
    [(4, 256, "a prefetch out of bounds"), (2, 16, "misaligned"), (4, 24, "misaligned"), (64, 0, "out of bounds")],
)
def test_a_bad_prefetch_is_a_fault(start, num_bytes, message):
    with pytest.raises(ptxsim.Fault, match=message):
        _dependent[(1,)](torch.ones(64), torch.zeros(1), start, num_bytes, None)
