"""Runs a kernel of any back end on host tensors, and holds the Triton kernels to their reference twins.

Plain functions, because `benchmarks/gpu.py` runs them too. `twin_cases.py` lists their cases.
"""

from dataclasses import replace

import torch

from tokenloom.kernels.formats import INT8, StoredMatrix
from tokenloom.kernels.interface import (
    NO_EXPERT,
    PADDING,
    SEEN,
    Activation,
    Attention,
    Batch,
    LayerCache,
    Norm,
    Router,
    SamplingRow,
    SamplingTable,
    block_shapes,
)
from tokenloom.kernels.lora_table import WIDTH, LoraTable
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.messages.sentinels import ALL_BANNED, NOT_A_NUMBER
from tokenloom.workers.startup.self_check.harness import Harness

REFERENCE = ReferenceKernels()
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FEATURES = {
    "plain": lambda heads, size: {},
    "rope": lambda heads, size: {"rope": torch.rand(600, 2, size // 2)},
    "partial rope": lambda heads, size: {"rope": torch.rand(600, 2, 3)},
    "window": lambda heads, size: {"window": 21},
    "soft cap": lambda heads, size: {"soft_cap": 1.5},
    "alibi": lambda heads, size: {"alibi_slopes": torch.rand(heads)},
    "distance bias": lambda heads, size: {"distance_bias": torch.randn(heads, 9)},
    "head norms": lambda heads, size: {
        "head_gains": torch.randn(2, size),
        "head_eps": 0.1,
        "rope": torch.rand(600, 2, 3),
    },
    "value norms": lambda heads, size: FEATURES["head norms"](heads, size) | {"norms_values": True},
    "sinks": lambda heads, size: {"sinks": torch.randn(heads) * 3, "window": 21},
}
# Each takes the number of experts.
ROUTERS = {
    "softmax": lambda count: {"normalizes": False},
    "normalised": lambda count: {"factors": torch.rand(count) + 0.5},
    "sigmoid": lambda count: {"uses_sigmoid": True, "normalizes": False, "choice_bias": torch.randn(count).round() / 8},
    "groups": lambda count: {
        "uses_sigmoid": True,
        "choice_bias": torch.arange(count) // (count // 5) % 3 / 16,  # by group, so that equal sums round alike
        "num_groups": 5,
        "top_groups": 2,
    },
}
SAMPLING_ROWS = [
    SamplingRow(),
    SamplingRow(top_k=1),
    SamplingRow(top_k=7, temperature=3),
    SamplingRow(top_k=500_000),
    SamplingRow(top_p=0.8, temperature=0.7),
    SamplingRow(top_p=1e-9),
    SamplingRow(min_p=0.05),
    SamplingRow(top_k=40, top_p=0.9, min_p=0.01),
    SamplingRow(0.8, 20, 1, 0, 1.3, 0.5, -0.25, counts_row=1, bias_row=1),
]


def ints(values, device="cpu"):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def given(kernels, x, dtype=None):
    return x.to(kernels.device, dtype or kernels.dtype, copy=True)


def stored(weight, int8=False):
    return StoredMatrix.from_floats(weight, INT8 if int8 else None)


def moved(kernels, settings):
    """Returns a copy of a dataclass with its tensors on the back end's device."""
    return replace(settings, **{name: x.to(kernels.device) for name, x in vars(settings).items() if torch.is_tensor(x)})


def random_for(kernels, *shape, scale=1.0):
    """Returns random float32 values that the back end's own type holds exactly."""
    return (torch.randn(shape) * scale).to(kernels.dtype).float()


def assert_close(kernels, actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[kernels.dtype], rtol=TOLERANCES[kernels.dtype])


def assert_same(kernels, actual, expected):
    """Requires the same bits if the back end promises them in any batch, and otherwise allows for rounding."""
    if getattr(kernels, "is_invariant", True):
        assert torch.equal(actual, expected)
    else:
        assert_close(kernels, actual, expected)


def run_linear(kernels, x, weight, bias=None, activation=Activation.NONE, gated=False, dtype=None, int8=False):
    guarded = given(kernels, torch.full((len(x), len(weight) // (1 + gated) + 1), 7.0), dtype)
    matrix = kernels.pack(stored(weight, int8), bias, activation, gated)
    kernels.linear(given(kernels, x), matrix, guarded[:, :-1])
    assert (guarded[:, -1] == 7).all(), "wrote past the end of a row"
    return guarded[:, :-1].float().cpu()


def run_add_norm(kernels, updates, residual, norm, update_norm=None):
    summed, out = given(kernels, residual, torch.float32), given(kernels, residual)
    addends = None if updates is None else given(kernels, updates)
    kernels.add_norm(addends, summed, moved(kernels, norm), out, update_norm and moved(kernels, update_norm))
    return summed.cpu(), out.float().cpu()


def run_attention(kernels, attention, sequences, tokens_per_block, cuts, num_blocks=0, sees_all=False, spacing=1):
    """Feeds all sequences up to each cut in turn, over shuffled blocks at the end of a pool full of NaN.

    With a `spacing`, other layers' blocks lie between these. A read-only layer has its cache written just before.
    """
    longest, attention = max(map(len, sequences)), moved(kernels, attention)
    width = -(-longest // tokens_per_block)
    num_blocks = max(num_blocks, len(sequences) * width)
    table = num_blocks - 1 - ints(torch.randperm(len(sequences) * width), kernels.device).view(-1, width)
    table[0] = table[0].sort().values  # so that some blocks are neighbours
    shapes = block_shapes(kernels, attention.head_size, attention.value_size, tokens_per_block)
    pool = [kernels.zeros((attention.num_kv_heads, num_blocks, spacing, *shape), kernels.kv_dtype) for shape in shapes]
    cache, outputs = LayerCache(*(half.fill_(torch.nan)[:, :, -1] for half in pool), tokens_per_block), {}
    for start, end in zip([0, *cuts], [*cuts, longest], strict=True):
        step = [(row, p) for row, each in enumerate(sequences) for p in range(start, min(len(each), end))]
        padding = [(0, PADDING)] * (-len(step) % 4 if kernels.buckets else 0)
        rows, positions = (ints(column, kernels.device) for column in zip(*step, *padding, strict=True))
        qkv = given(kernels, torch.stack([sequences[row][position] for row, position in step + padding]))
        out = kernels.activations(len(qkv), attention.num_heads * attention.value_size)
        lengths = ints(list(map(len, sequences)), kernels.device)[rows] if sees_all else None
        batch = Batch(rows, positions, rows, table, lengths, is_decoding=end - start == 1)
        if attention.is_read_only:
            kernels.write_kv(qkv.clone(), batch, replace(attention, is_read_only=False), cache)
            qkv[:, out.shape[1] :] = torch.nan
        kernels.write_and_attend(qkv, kernels.plan(batch, attention), attention, cache, out)
        outputs.update(zip(step, out.float().cpu(), strict=False))
    assert all(half[:, :, :-1].float().isnan().all() for half in pool), "wrote to another layer's blocks"
    return torch.stack([outputs[key] for key in sorted(outputs)])


def run_route(kernels, logits, router, positions=None):
    positions = ints(range(len(logits)) if positions is None else positions, kernels.device)
    return kernels.route(given(kernels, logits, torch.float32), moved(kernels, router), positions)


def on_host(routing):
    return [each.to("cpu", copy=True) for each in routing]


def run_sample(kernels, logits, settings, counts=None, bias=None, seed=-5):
    """Draws row i of the logits at position i. Returns the three parts of `Draws`, and then all log probs."""
    count, zeros = len(logits), torch.zeros(logits.shape[1])
    state = [torch.stack([zeros, zeros if x is None else x]) for x in (counts, bias)]
    table = (
        torch.tensor([SamplingRow()] + [settings] * count),
        torch.tensor([0] + [seed] * count),
        *state,
        ints([7] * (count + 1)),
    )
    logits, *table = (x.to(kernels.device, copy=True) for x in (logits, *table))
    rows, positions = ints(range(count, 0, -1), kernels.device), ints(range(count), kernels.device)
    draws = kernels.sample(logits, rows, positions, SamplingTable(*table)).split()
    assert table[-1][0] == 7 and torch.equal(table[-1][rows], draws[0])
    return [x.cpu() for x in (*draws, logits)]


def check_linear(kernels, height, outputs, inputs, dtype=None):
    x, weight = random_for(kernels, height, inputs), random_for(kernels, outputs, inputs, scale=inputs**-0.5)
    assert_close(kernels, run_linear(kernels, x, weight, dtype=dtype), run_linear(REFERENCE, x, weight))


def check_int8(kernels, height, outputs, inputs, gated=False):
    """Checks int8 products and lookups. The tolerance allows for the CPU's rounding of activations to 16 bits."""
    x, weight = random_for(kernels, height, inputs), torch.randn(outputs, inputs) * inputs**-0.5
    weight[0], weight[1, 0] = 0, 3
    case = x, weight, torch.randn(outputs), Activation.SILU, gated
    actual, tolerance = run_linear(kernels, *case, int8=True), max(5e-4, 3 * TOLERANCES[kernels.dtype])
    torch.testing.assert_close(actual, run_linear(REFERENCE, *case, int8=True), atol=tolerance, rtol=tolerance)
    assert (actual - run_linear(REFERENCE, *case)).abs().mean() < 0.01
    assert_same(kernels, run_linear(kernels, x[-1:], *case[1:], int8=True), actual[-1:])

    ids, rows = ints([outputs - 1, 1, outputs], kernels.device), kernels.activations(3, inputs).fill_(7)
    kernels.embed(ids, kernels.pack(stored(weight, int8=True)), range(outputs), rows, 2.0)
    expected = 2 * REFERENCE.pack(stored(weight, int8=True)).weights[[-1, 1, 0]]
    assert torch.equal(rows.cpu(), expected.to(kernels.dtype))


def check_stored_int8(kernels, group=64):
    """Integers that come with their scales, as from a quantised checkpoint, are not rounded again."""
    matrix = INT8.quantize(torch.randn(70, 200) * 200**-0.5, group)
    weight, x = INT8.dequantize(matrix), random_for(kernels, 3, 200)
    packed, out, rows = kernels.pack(matrix), kernels.activations(3, 70), kernels.activations(70, 200)
    kernels.linear(given(kernels, x), packed, out)
    tolerance = max(5e-4, 3 * TOLERANCES[kernels.dtype])
    torch.testing.assert_close(out.float().cpu(), x @ weight.T, atol=tolerance, rtol=tolerance)
    kernels.embed(ints(range(70), kernels.device), packed, range(70), rows)
    assert torch.equal(rows.cpu(), weight.to(kernels.dtype))


def check_lora(kernels, height, outputs, inputs, gated=False, int8=False):
    """Checks a batch with three adapters, an emptied slot and plain rows.

    A row must have the bits that it has alone.
    """
    x, weight = random_for(kernels, height, inputs), random_for(kernels, outputs, inputs, scale=inputs**-0.5)
    ranks, slots = {0: 1, 2: 40, 4: 17, 3: 2}, ints([0, 4, -1, 2, 3, 4, 4] * height)[:height]
    factors = {slot: (torch.randn(r, inputs) * inputs**-0.5, torch.randn(outputs, r) / r) for slot, r in ranks.items()}
    factors[2][1][: outputs // 2, :30] = factors[4][1][: outputs // 2] = 0

    def run(each, rows, slots):
        lora_table = LoraTable(each.zeros((5, WIDTH), torch.int64), 40)
        for slot, pair in factors.items():
            lora_table.put(slot, ranks[slot], each.pack_lora(*pair))
        lora_table.put(3, 0, ())
        matrix = each.pack(stored(weight, int8), None, Activation.SILU, gated)
        out = each.activations(len(rows), outputs // (1 + gated))
        each.linear(
            given(each, rows),
            replace(matrix, lora_table=lora_table),
            out,
            None if slots is None else slots.to(each.device),
        )
        return out.float().cpu()

    actual, tolerance = run(kernels, x, slots), max(5e-4 * int8, 4 * TOLERANCES[kernels.dtype])
    torch.testing.assert_close(actual, run(REFERENCE, x, slots), atol=tolerance, rtol=tolerance)
    assert torch.equal(run(kernels, x, None)[2::7], actual[2::7])
    assert_same(kernels, run(kernels, x[3:4], slots[3:4]), actual[3:4])


def check_activation(kernels, activation, gated):
    x = (torch.linspace(-1, 1, 9)[:, None] ** 3 * 30).to(kernels.dtype).float()
    case = x, torch.randint(-8, 9, (2100, 1)) / 4, torch.randn(2100), activation, gated
    actual, expected = run_linear(kernels, *case), run_linear(REFERENCE, *case)
    torch.testing.assert_close(actual, expected, atol=30 * TOLERANCES[kernels.dtype], rtol=TOLERANCES[kernels.dtype])


def check_embedding(kernels):
    weight, ids, out = random_for(kernels, 21, 1030), torch.randperm(21), kernels.activations(21, 1030).fill_(7)
    kernels.embed(ints(ids, kernels.device), kernels.pack(stored(weight[5:15])), range(5, 15), out)
    weight[:5] = weight[15:] = 0
    assert torch.equal(out.float().cpu(), weight[ids])


def check_add_norm(kernels, width, centered, num_updates, num_norms=1):
    """Checks `add_norm`. With two norms, the second is applied to the updates."""
    norms = [
        Norm(torch.randn(width), torch.randn(width) if centered else None, 1e-5, centered) for _ in range(num_norms)
    ]
    case = random_for(kernels, num_updates, 5, width) if num_updates else None, torch.randn(5, width) + 3, *norms
    assert_close(kernels, run_add_norm(kernels, *case), run_add_norm(REFERENCE, *case))


def check_scale(kernels):
    x = random_for(kernels, 5, 1030)
    for shape in (5, 1030), (5, 1), (1, 1):
        factors, scaled = random_for(kernels, *shape), given(kernels, x)
        kernels.scale(scaled[:, :-1], given(kernels, factors)[:, :1029])
        expected = torch.cat([(x * factors)[:, :-1], x[:, -1:]], dim=1)
        assert torch.equal(scaled.cpu(), expected.to(kernels.dtype))


def check_route(kernels, kind, num_experts=20, top_k=3):
    """Checks a rank's share of the routing. Most tokens have ties, which must break as they do for a token alone."""
    router = Router(top_k, range(2, num_experts - 3), **ROUTERS[kind](num_experts))
    logits, positions = torch.randint(4, (19, num_experts)) / 2, [*range(18), PADDING]
    logits[1], logits[2, ::2], logits[3] = 0, -200, logits[3] + 90
    experts, weights = on_host(run_route(kernels, logits, router, positions))
    expected = run_route(REFERENCE, logits, router, positions)
    assert torch.equal(experts, expected.experts) and (experts[-1] == NO_EXPERT).all()
    torch.testing.assert_close(weights[:-1], expected.weights[:-1], atol=1e-6, rtol=1e-5)
    for row in 0, 1, 17:
        alone = on_host(run_route(kernels, logits[row : row + 1], router))
        assert torch.equal(alone[0][0], experts[row]) and torch.equal(alone[1][0], weights[row])


def check_route_of_odd_logits(kernels):
    """Of equals the first win, and whatever the logits are, a token gets experts that exist and differ."""
    logits = torch.zeros(5, 10)
    logits[1], logits[2], logits[3, 4:], logits[4, 7] = torch.nan, -torch.inf, torch.inf, torch.nan
    for kind, options in ROUTERS.items():
        router = replace(Router(3, range(10), **options(10)), choice_bias=None)
        experts = on_host(run_route(kernels, logits, router))[0].tolist()
        assert experts == [[0, 1, 2]] * 3 + [[4, 5, 6], [0, 1, 2]], kind


def check_experts(kernels, height, hidden, inner, num_experts=7, top_k=3, int8=False, adds=False, gate_clamp=None):
    """Checks a rank's experts, of which one is crowded and one idle. A token must have the bits that it has alone."""
    router, activation = Router(top_k, range(1, num_experts + 1)), Activation.NONE if gate_clamp else Activation.SILU
    x, before = random_for(kernels, 2, height, hidden)
    logits = torch.randn(height, num_experts + 2)
    logits[:, 1], logits[:, 2] = 3, -99
    ups = random_for(kernels, num_experts, 2 * inner, hidden, scale=hidden**-0.5)
    downs = random_for(kernels, num_experts, hidden, inner, scale=inner**-0.5)
    ups[1] = torch.nan if not int8 else 0  # it must not be read
    biases = [torch.randn(each.shape[:2]) if gate_clamp else [None] * num_experts for each in (ups, downs)]

    def run(each, rows):
        up = [each.pack(stored(w, int8), bias, activation, True) for w, bias in zip(ups, biases[0], strict=True)]
        up = each.make_set([replace(matrix, gate_clamp=gate_clamp) for matrix in up])
        down = each.make_set([each.pack(stored(w, int8), bias) for w, bias in zip(downs, biases[1], strict=True)])
        out = given(each, before[rows])
        each.mix_experts(given(each, x[rows]), run_route(each, logits[rows], router), up, down, out, adds)
        return out.float().cpu()

    actual, tolerance = run(kernels, slice(None)), max(1e-3 * int8, 3 * TOLERANCES[kernels.dtype])
    torch.testing.assert_close(actual, run(REFERENCE, slice(None)), atol=tolerance, rtol=tolerance)
    assert_same(kernels, run(kernels, slice(-1, None)), actual[-1:])


def check_linear_by_head(kernels, height, heads, outputs, inputs, int8=False):
    x, weights = random_for(kernels, height, heads * inputs), random_for(kernels, heads, outputs, inputs) / 8

    def run(each, rows):
        out = each.activations(len(rows), heads * outputs).fill_(torch.nan)
        each.linear_by_head(given(each, rows), each.make_set([each.pack(stored(w, int8)) for w in weights]), out)
        return out.float().cpu()

    actual, tolerance = run(kernels, x), max(5e-4 * int8, 3 * TOLERANCES[kernels.dtype])
    torch.testing.assert_close(actual, run(REFERENCE, x), atol=tolerance, rtol=tolerance)
    assert_same(kernels, run(kernels, x[-1:]), actual[-1:])


def check_attention(
    kernels, feature, heads, kv_heads, size, tokens_per_block, lengths, cuts, num_blocks=0, spacing=1, **more
):
    """Checks attention, and that a token has the same bits in one long prompt, in a chunk and alone."""
    latent_size = more.get("latent_size", 0)
    attention = Attention(heads, kv_heads, size, (size + latent_size) ** -0.5, **FEATURES[feature](heads, size) | more)
    width = (heads + kv_heads) * (size + latent_size) + (0 if latent_size else kv_heads * size)
    sequences = [random_for(kernels, length, width) for length in lengths]
    whole = run_attention(kernels, attention, sequences, tokens_per_block, [], num_blocks, spacing=spacing)
    assert_close(kernels, whole, run_attention(REFERENCE, attention, sequences, tokens_per_block, []))
    assert_same(kernels, run_attention(kernels, attention, sequences[:1], 16, cuts), whole[: lengths[0]])


def check_encoder_attention(kernels, lengths):
    attention = Attention(1, 1, 20, 0.2, distance_bias=torch.randn(1, 9))
    sequences = [random_for(kernels, length, 3 * 20) for length in lengths]
    whole, alone, expected = (
        run_attention(each, attention, sequences[:count], 16, [], sees_all=True)
        for each, count in [(kernels, None), (kernels, 1), (REFERENCE, None)]
    )
    assert_close(kernels, whole, expected)
    assert_same(kernels, alone, whole[: lengths[0]])


def check_long_contexts(kernels, heads, kv_heads, size, contexts, counts, **more):
    """Checks a step on a filled cache, in which sequence i has contexts[i] positions, of which counts[i] are new.

    Each has the bits that it has alone, though the batch decides over how many programs it is spread.
    """
    attention, width = Attention(heads, kv_heads, size, size**-0.5, **more), -(-max(contexts) // 16)
    pool = random_for(kernels, 2, kv_heads, width + len(contexts), 16, size)
    table = torch.stack([torch.randperm(width) for _ in contexts])  # the sequences share all but their last block
    table[range(len(contexts)), [(end - 1) // 16 for end in contexts]] = width + torch.arange(len(contexts))
    qkvs = [random_for(kernels, count, (heads + 2 * kv_heads) * size) for count in counts]

    def run(each, chosen):
        step = [(row, p) for row in chosen for p in range(contexts[row] - counts[row], contexts[row])]
        rows, positions = (ints(column, each.device) for column in zip(*step, strict=True))
        batch = Batch(rows, positions, rows, ints(table, each.device), is_decoding=len(step) == len(chosen))
        qkv, out = given(each, torch.cat([qkvs[row] for row in chosen])), each.activations(len(step), heads * size)
        batch, cache = each.plan(batch, attention), LayerCache(*given(each, pool), 16)
        for _ in range(2):  # as the layers of a model do, which share the plan
            each.write_and_attend(qkv, batch, attention, cache, out.zero_())
        return out.float().cpu()

    together, expected = (run(each, range(len(contexts))) for each in (kernels, REFERENCE))
    # An average over thousands of values is small, so the tolerance is relative to each token's own size.
    assert ((together - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[kernels.dtype]
    assert_same(kernels, run(kernels, [0]), together[: counts[0]])


def check_block_copies(kernels):
    pool, copies = random_for(kernels, 2, 3, 6, 16, 80), [(0, 1), (1, 5), (4, 0), (2, 4)]
    kernels.copy_blocks(copied := given(kernels, pool), copies)
    assert torch.equal(copied.float().cpu(), pool[:, :, [4, 0, 2, 3, 2, 0]])


def check_sample(kernels, settings, count, size):
    logits = torch.randn(count, size) * 2
    logits[:, ::5] = -torch.inf
    case = logits, settings, torch.randint(3, (size,)) + SEEN * torch.randint(2, (size,)), torch.randn(size)
    torch.testing.assert_close(run_sample(kernels, *case), run_sample(REFERENCE, *case), atol=3e-5, rtol=1e-5)


def check_logits_without_a_softmax(kernels, top_k):
    logits = torch.randn(4, 37)
    logits[0, 36], logits[1], logits[2, 9], logits[3] = torch.nan, -torch.inf, torch.inf, torch.nan
    tokens, log_probs, *_ = run_sample(kernels, logits, SamplingRow(temperature=0.5, top_k=top_k))
    assert tokens.tolist() == [NOT_A_NUMBER, ALL_BANNED, 9, NOT_A_NUMBER]
    assert log_probs[2] == 0


def check_ties_at_the_boundary(kernels):
    logits = torch.tensor([1.0, 3, 2, 2, 0, 2, 3]).repeat(24, 1)
    assert set(run_sample(kernels, logits, SamplingRow(top_k=1))[0].tolist()) == {1}
    assert set(run_sample(kernels, logits, SamplingRow(top_k=3, temperature=9))[0].tolist()) == {1, 2, 3, 5, 6}


def check_more_ties_than_a_shortlist_holds(kernels):
    logits = torch.randn(3, 9000).sign()
    for settings in SamplingRow(top_k=2), SamplingRow(top_k=2, top_p=0.5):
        torch.testing.assert_close(run_sample(kernels, logits, settings), run_sample(REFERENCE, logits, settings))


def check_log_softmax_and_top_k(kernels, k, size=203):
    logits = torch.randn(5, size).mul(4).round()  # many ties
    logits[0, 3:] = -torch.inf
    kernels.log_softmax(log_probs := given(kernels, logits, torch.float32))
    torch.testing.assert_close(log_probs.cpu(), logits.log_softmax(1), atol=1e-5, rtol=0)
    best = [x.cpu() for x in kernels.top_k(given(kernels, logits, torch.float32), k)]
    torch.testing.assert_close(best, REFERENCE.top_k(logits, k), atol=0, rtol=0)


def check_trial(kernels, trial):
    """Runs a trial of the self-check. The kernels of recurrent layers have the same bits in any batch in every mode."""
    trial.run(Harness(kernels, is_invariant=not isinstance(kernels, ReferenceKernels)))
