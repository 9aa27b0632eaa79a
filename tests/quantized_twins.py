"""Holds the CUDA kernels for grids and for FP8 to plain torch, as `twins` does the others."""

from dataclasses import replace
from functools import partial

import torch

from tokenloom.kernels.formats import WHOLE_ROW, Scaling, StoredMatrix, in_groups
from tokenloom.kernels.grids import FP8, UINT4, UINT5, UINT6, UINT8
from tokenloom.kernels.interface import Activation, Attention, Batch, GateClamp, LayerCache, Matrix, Router
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.workers.startup.self_check.cache_trials import AttentionTrial
from tokenloom.workers.startup.self_check.harness import Harness, relative_error

import twin_cases
import twins
from random_grids import LAYOUTS, random_matrix
from twins import REFERENCE, TOLERANCES, assert_same, given, ints, random_for

E4M3, E8M0, HALF = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float16
WITH_FP8 = {"rounds_to_fp8": True, "kv_dtype": E4M3}  # the back end's options for ON_FP8_UNITS
# No checkpoint has these, but a grid takes them, and ranks make the like when they cut a matrix.
ODD_LAYOUTS = {
    "groups of 48": (UINT5, Scaling(48, 96, torch.int8, torch.bfloat16, block_scales=HALF)),
    "wide groups": (UINT6, Scaling(256, scales=torch.float32, mins=E4M3)),
    "bytes in small groups": (UINT8, Scaling(16, scales=E8M0, zeros=torch.float32)),
    "FP8 in small groups": (FP8, Scaling(32, scales=torch.bfloat16)),
    "FP8 by tensor": (FP8, Scaling(WHOLE_ROW, WHOLE_ROW, scales=HALF, block_scales=torch.float32)),
}
ALL_LAYOUTS = LAYOUTS | ODD_LAYOUTS


class RoundingTwin(ReferenceKernels):
    """The reference kernels, with the inputs of FP8 weights rounded as the manual says."""

    def __init__(self, *args):
        super().__init__(*args)
        self._groups = {}

    def pack(self, stored, *args):
        matrix = super().pack(stored, *args)
        if stored.format == FP8 and stored.group % 128 == 0:
            self._groups[matrix.weights.data_ptr()] = stored.shape[1] if stored.group >= stored.shape[1] else 128
        return matrix

    def linear(self, x, matrix, out, lora_slots=None):
        if group := self._groups.get(matrix.weights.data_ptr()):
            scales = in_groups(x, group).abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
            x = ((in_groups(x, group) * scales.reciprocal()).to(E4M3).float() * scales).flatten(1)[:, : x.shape[1]]
        super().linear(x, matrix, out, lora_slots)


def twin_of(kernels):
    return RoundingTwin() if getattr(kernels, "rounds_to_fp8", False) else REFERENCE


def matrix_of(layout, outputs, inputs):
    return random_matrix(*ALL_LAYOUTS[layout], outputs, inputs)


def assert_rows_close(kernels, actual, expected, tolerance=0.0):
    assert relative_error(actual, expected) <= max(tolerance, TOLERANCES[kernels.dtype])


def run_linear(kernels, x, matrix, dtype=None, lora_slots=None):
    """Runs a packed layer. Neither the rest of the inputs' rows nor that of the outputs' may be touched."""
    inputs = kernels.activations(len(x), x.shape[1] + 16).fill_(torch.nan)[:, :-16].copy_(x)
    guarded = kernels.activations(len(x), matrix.shape[0] // (1 + matrix.gated) + 1, dtype).fill_(7)
    kernels.linear(inputs, matrix, guarded[:, :-1], None if lora_slots is None else lora_slots.to(kernels.device))
    assert (guarded[:, -1] == 7).all(), "wrote past the end of a row"
    return guarded[:, :-1].float().cpu()


def check_product(kernels, layout, height=3, outputs=70, inputs=416, gated=False):
    """Checks a layer with a bias, and that its last row has the bits that it has alone."""
    layer = matrix_of(layout, outputs, inputs), torch.randn(outputs), Activation.SILU if gated else Activation.NONE
    x = (torch.randn(height, inputs) * torch.rand(height, 1) * 4 * inputs**-0.5).to(kernels.dtype).float()
    matrix, twin = kernels.pack(*layer, gated), twin_of(kernels)
    actual = run_linear(kernels, x, matrix)
    assert_rows_close(kernels, actual, run_linear(twin, x, twin.pack(*layer, gated)))
    if height > 3:
        assert_same(kernels, run_linear(kernels, x[-1:], matrix), actual[-1:])


def check_every_weight(kernels, layout, outputs=37, inputs=400):
    """Reads each weight through a lookup, and some through a product with unit vectors."""
    stored = matrix_of(layout, outputs, inputs)
    table, weights, out = (
        kernels.pack(stored),
        stored.format.dequantize(stored),
        kernels.activations(4, inputs).fill_(7),
    )
    kernels.embed(ints([outputs + 4, 5, 4, outputs + 5], kernels.device), table, range(5, outputs + 5), out, 2.0)
    expected, eps = torch.cat([2 * weights[[-1, 0]], torch.zeros(2, inputs)]), torch.finfo(kernels.dtype).eps
    torch.testing.assert_close(out.float().cpu(), expected, atol=1e-6, rtol=eps)

    columns = torch.randperm(inputs)[:16].index_fill(0, torch.tensor(0), inputs - 1)
    actual = run_linear(kernels, torch.eye(inputs)[columns], table, torch.float32)
    assert ((actual - weights.T[columns]).abs() <= 2 * eps * weights.abs().amax(1)).all()


def check_rounding_at_load(kernels, format):
    """Checks floats that the back end rounds, a few rows at a time."""
    x, floats = random_for(kernels, 3, 192), StoredMatrix.from_floats(torch.randn(40, 192), format)
    matrix, twin = kernels.pack(floats), twin_of(kernels)
    assert_rows_close(kernels, run_linear(kernels, x, matrix), run_linear(twin, x, twin.pack(floats)))


def check_many_rows(kernels, layout, height, outputs=64, inputs=208):
    """Checks a gated layer whose product goes to torch, unless it must be invariant."""
    x, layer = (
        random_for(kernels, height, inputs, scale=0.2),
        (matrix_of(layout, outputs, inputs), None, Activation.SILU),
    )
    actual, expected = (run_linear(each, x, each.pack(*layer, True)) for each in (kernels, twin_of(kernels)))
    assert_rows_close(kernels, actual, expected)


def check_stacked(kernels, layouts, height=5, inputs=256):
    """Checks a layer whose parts differ in format, with an adapter and without."""
    parts = [
        (matrix_of(layout, outputs, inputs), torch.randn(outputs))
        for layout, outputs in zip(layouts, (48, 22), strict=True)
    ]
    parts.append((StoredMatrix.from_floats(random_for(kernels, 16, inputs)), None))
    # Rounding to FP8 changes none of these, so the twin's adapter sees them as they are.
    x, slots = (
        torch.randint(-7, 8, (height, inputs)).index_fill(1, torch.tensor([0, 128]), 7) / 32,
        ints([0, -1] * height),
    )
    factors = torch.randn(4, inputs) / 4, torch.randn(86, 4)

    def run(each, slots):
        lora_table = LoraTable(each.zeros((1, WIDTH), torch.int64), 4)
        lora_table.put(0, 4, each.pack_lora(*factors))
        matrix = Matrix.stacked([each.pack(*part) for part in parts])
        return run_linear(each, x, replace(matrix, lora_table=lora_table), lora_slots=slots)

    plain, adapted = run(kernels, None), run(kernels, slots[:height])
    assert_rows_close(kernels, plain, run(REFERENCE, None))
    assert_rows_close(kernels, adapted, run(REFERENCE, slots[:height]))
    assert_same(kernels, plain[1::2], adapted[1::2])


def check_experts(kernels, layout, height=9, hidden=160, inner=144, gate_clamp=None, tolerance=0.0):
    router, activation = Router(2, range(1, 5)), Activation.NONE if gate_clamp else Activation.SILU
    x, logits = random_for(kernels, height, hidden, scale=0.2), torch.randn(height, 5)
    ups, downs = (
        [(matrix_of(layout, *shape), torch.randn(shape[0]) if gate_clamp else None) for _ in router.held]
        for shape in [(2 * inner, hidden), (hidden, inner)]
    )

    def run(each, rows):
        up = each.make_set([replace(each.pack(*layer, activation, True), gate_clamp=gate_clamp) for layer in ups])
        down, out = each.make_set([each.pack(*layer) for layer in downs]), given(each, x[rows])
        each.mix_experts(given(each, x[rows]), twins.run_route(each, logits[rows], router), up, down, out, False)
        return out.float().cpu()

    actual = run(kernels, slice(None))
    assert_rows_close(kernels, actual, run(twin_of(kernels), slice(None)), tolerance)
    assert_same(kernels, run(kernels, slice(-1, None)), actual[-1:])


def check_by_head(kernels, layout, heads=3, outputs=20, inputs=144):
    x, members = random_for(kernels, 5, heads * inputs), [matrix_of(layout, outputs, inputs) for _ in range(heads)]

    def run(each):
        out = each.activations(len(x), heads * outputs).fill_(torch.nan)
        each.linear_by_head(given(each, x), each.make_set(list(map(each.pack, members))), out)
        return out.float().cpu()

    assert_rows_close(kernels, run(kernels), run(twin_of(kernels)))


def check_odd_inputs(kernels, layout):
    """A row of zeros has no scale, and one with NaN or infinity must give NaN. Neither may touch another row."""
    x, matrix = random_for(kernels, 4, 416), kernels.pack(matrix_of(layout, 70, 416), torch.zeros(70))
    expected = run_linear(kernels, x, matrix)
    x[0], x[1, 300], x[2, 5] = 0, torch.nan, torch.inf
    actual = run_linear(kernels, x, matrix)
    assert (actual[0] == 0).all() and actual[1:3].isnan().all() and torch.equal(actual[3], expected[3])


def check_cache_writes(kernels):
    """Keys and values of any size become the nearest e4m3, in a prompt and in decoding, and stay so in a copy."""
    attention, table = Attention(1, 1, 64, 0.1), ints([[1], [2], [0]], kernels.device)
    qkv = (torch.randn(3, 192) * 10 ** torch.randint(-3, 4, (3, 192)).float()).to(kernels.dtype)
    qkv[0, 64:70] = qkv[0, 128:134] = torch.tensor([torch.inf, -torch.inf, torch.nan, 464, 17, 2**-10])
    expected = qkv[[2, 0, 1, 0], 64:].float().clamp(-448, 448).to(E4M3).float()
    for is_decoding in False, True:
        pool, rows = kernels.zeros((2, 1, 4, 16, 64), E4M3), ints(range(3), kernels.device)
        batch = kernels.plan(Batch(rows, rows * 0, rows, table, is_decoding=is_decoding), attention)
        kernels.write_and_attend(
            given(kernels, qkv), batch, attention, LayerCache(*pool, 16), kernels.activations(3, 64)
        )
        kernels.copy_blocks(pool, [(1, 3)])
        actual = torch.cat(list(pool.cpu().float()[:, 0, :, 0]), 1)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def check_attention(kernels, feature, heads, kv_heads, size, lengths, cuts, latent_size=0):
    """Checks attention over values that e4m3 holds, and that a token has the same bits in a prompt and alone."""
    options = twins.FEATURES[feature](heads, size)
    attention = Attention(heads, kv_heads, size, (size + latent_size) ** -0.5, **options, latent_size=latent_size)
    width = (heads + kv_heads) * (size + latent_size) + (0 if latent_size else kv_heads * size)
    sequences = [torch.randn(length, width).to(E4M3).float() for length in lengths]
    whole = twins.run_attention(kernels, attention, sequences, 16, [], spacing=2)
    twins.assert_close(kernels, whole, twins.run_attention(REFERENCE, attention, sequences, 16, []))
    assert_same(kernels, twins.run_attention(kernels, attention, sequences[:1], 16, cuts), whole[: lengths[0]])


def check_trial(kernels, trial):
    trial.run(Harness(kernels, is_invariant=getattr(kernels, "is_invariant", False)))


WIDENED = {
    **{f"weights of {layout}": partial(check_every_weight, layout=layout) for layout in ALL_LAYOUTS},
    "weights of a long row": partial(check_every_weight, layout="Q5_K", outputs=3, inputs=4608),
    "weights of a short row": partial(check_every_weight, layout="AWQ", inputs=37),
    "product, gated": partial(check_product, layout="Q4_K", gated=True),
    "product, some rows": partial(check_product, layout="NVFP4", height=40),
    "product, more rows": partial(check_product, layout="Q6_K", height=100, inputs=512),
    "product, a tall tile": partial(check_product, layout="AWQ", height=520, inputs=250),
    "product, many rows": partial(check_many_rows, layout="Q5_1", height=520),
    "product, stacked": partial(check_stacked, layouts=("Q4_K", "Q6_K")),
    "product, stacked with many rows": partial(check_stacked, layouts=("Q8_0", "Q4_0"), height=520),
    "experts, MXFP4": partial(check_experts, layout="MXFP4", gate_clamp=GateClamp(0.8, 1.702)),
    "experts, Q5_K": partial(check_experts, layout="Q5_K", height=70),
    "by head": partial(check_by_head, layout="W4A16"),
    "rounded at load": partial(check_rounding_at_load, format=UINT4),
}
FP8_LAYOUTS = "FP8 by row", "FP8 blocks"
FP8_PRODUCTS = {
    "product": partial(check_product, gated=True),
    "product, some rows": partial(check_product, height=40, inputs=250),
    "product, a tall tile": partial(check_product, height=520, inputs=256),
    "product, a long row": partial(check_product, outputs=6, inputs=16_400),
    "product, many rows": partial(check_many_rows, height=100),
    "odd inputs": check_odd_inputs,
    "by head": check_by_head,
    # The twin's inner activations are wider, so some of them round the other way.
    "experts": partial(check_experts, tolerance=0.06),
}
ON_FP8_UNITS = {
    **{f"{name}, {each}": partial(check, layout=each) for name, check in FP8_PRODUCTS.items() for each in FP8_LAYOUTS},
    "product, FP8 by tensor": partial(check_many_rows, layout="FP8 by tensor", height=100),
    "product, FP8 in small groups": partial(check_product, layout="FP8 in small groups"),
    "product, stacked FP8": partial(check_stacked, layouts=FP8_LAYOUTS),
    "FP8 rounded at load": partial(check_rounding_at_load, format=FP8),
    "FP8 cache": check_cache_writes,
    "attention, FP8": partial(check_attention, feature="window", heads=6, kv_heads=2, size=20, **twin_cases.SHORT),
    "attention, FP8 latent": partial(
        check_attention, feature="plain", heads=4, kv_heads=1, size=16, latent_size=64, **twin_cases.SHORT
    ),
    "attention, FP8 heads of 128": partial(
        check_trial, trial=AttentionTrial("decoder", 2, 1, 128, 16, num_rope_pairs=64, head_eps=1e-6, norms_values=True)
    ),
}
