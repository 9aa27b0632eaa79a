"""Names each case on which the checks of `twins.py` are run, by the tests and by `benchmarks/gpu.py`."""

from functools import partial

import torch

from tokenloom.kernels.interface import Activation, GateClamp, SamplingRow
from tokenloom.models.blocks.uses import ConvolutionUse, GatedNormUse, RecurrenceUse
from tokenloom.workers.startup.self_check.state_trials import ConvolutionTrial, GatedNormTrial, RecurrenceTrial

from twins import (
    FEATURES,
    ROUTERS,
    SAMPLING_ROWS,
    check_activation,
    check_add_norm,
    check_attention,
    check_block_copies,
    check_embedding,
    check_encoder_attention,
    check_experts,
    check_int8,
    check_linear,
    check_linear_by_head,
    check_log_softmax_and_top_k,
    check_logits_without_a_softmax,
    check_long_contexts,
    check_lora,
    check_more_ties_than_a_shortlist_holds,
    check_route,
    check_route_of_odd_logits,
    check_sample,
    check_scale,
    check_stored_int8,
    check_ties_at_the_boundary,
    check_trial,
)

SHORT = {"lengths": (40, 1, 16, 17), "cuts": (1, 2, 15, 16, 17, 39)}
ACROSS_SPLITS = {"lengths": (515, 20), "cuts": (254, 255, 256, 257, 511, 512, 513)}
ATTENTION_KINDS = {
    "latent": {"feature": "rope", "heads": 6, "kv_heads": 1, "size": 8, "latent_size": 70},
    "latent, many heads": {"feature": "window", "heads": 34, "kv_heads": 1, "size": 16, "latent_size": 32},
    "read-only": {"feature": "head norms", "heads": 4, "kv_heads": 2, "size": 20, "is_read_only": True},
    "spaced blocks": {"feature": "rope", "heads": 4, "kv_heads": 2, "size": 16, "spacing": 2},
}
EXPERTS = {
    "one token": {"height": 1, "hidden": 64, "inner": 32},
    "added": {"height": 70, "hidden": 101, "inner": 37, "adds": True},
    "clamped": {"height": 9, "hidden": 48, "inner": 20, "gate_clamp": GateClamp(0.8, 1.702)},
    "int8": {"height": 9, "hidden": 130, "inner": 70, "int8": True},
    "many pairs": {"height": 600, "hidden": 32, "inner": 16, "num_experts": 3, "top_k": 2},
}
RECURRENT_TRIALS = {
    "convolution": ConvolutionTrial(ConvolutionUse(70, 4, True, Activation.SILU)),
    "convolution, several slabs": ConvolutionTrial(ConvolutionUse(1040, 2, False, Activation.NONE)),
    "convolution, one tap": ConvolutionTrial(ConvolutionUse(16, 1, False, Activation.GELU)),
    "convolution, longer than a prompt": ConvolutionTrial(ConvolutionUse(5, 37, False, Activation.NONE)),
    "recurrence, DeltaNet": RecurrenceTrial(RecurrenceUse(4, 2, 10, 7, True, 0.0, torch.inf)),
    "recurrence, DeltaNet in bands": RecurrenceTrial(RecurrenceUse(1, 1, 128, 69, True, 0.0, torch.inf)),
    "recurrence, Mamba": RecurrenceTrial(RecurrenceUse(3, 1, 20, 33, False, 0.01, 1.5)),
    "gated norm, by head": GatedNormTrial((1, 9), GatedNormUse(21, 7, 0.1, False)),
    "gated norm, of all heads": GatedNormTrial((1, 9), GatedNormUse(1536, 1536, 1e-5, True)),
}
REAL_RECURRENT_TRIALS = {
    "convolution, Qwen 3.5": ConvolutionTrial(ConvolutionUse(8192, 4, False, Activation.SILU)),
    "recurrence, Qwen 3.5": RecurrenceTrial(RecurrenceUse(32, 16, 128, 128, True, 0.0, torch.inf)),
    "recurrence, Nemotron": RecurrenceTrial(RecurrenceUse(128, 8, 128, 80, False, 0.0, torch.inf)),
    "gated norm, Qwen 3.5": GatedNormTrial((1, 300), GatedNormUse(4096, 128, 1e-6, False)),
    "gated norm, Granite": GatedNormTrial((1, 300), GatedNormUse(8192, 8192, 1e-5, True)),
}
IN_ANY_TYPE = {
    **{name: partial(check_trial, trial=trial) for name, trial in RECURRENT_TRIALS.items()},
    "attention, both ways": partial(check_encoder_attention, lengths=(17, 1, 260)),
    "linear, one weight": partial(check_linear, height=1, outputs=1, inputs=1),
    "linear, few rows": partial(check_linear, height=70, outputs=101, inputs=200),
    "linear, several bands": partial(check_linear, height=1200, outputs=140, inputs=37),
    "linear, to float32": partial(check_linear, height=3, outputs=101, inputs=64, dtype=torch.float32),
    "int8": partial(check_int8, height=70, outputs=101, inputs=200),
    "int8, many rows": partial(check_int8, height=600, outputs=70, inputs=130),
    "int8, gated": partial(check_int8, height=3, outputs=70, inputs=64, gated=True),
    "int8, stored": check_stored_int8,
    "LoRA": partial(check_lora, height=5, outputs=270, inputs=1030),
    "LoRA, gated int8": partial(check_lora, height=5, outputs=70, inputs=20, gated=True, int8=True),
    "LoRA, several tiles": partial(check_lora, height=300, outputs=270, inputs=48),
    "embedding": check_embedding,
    "block copies": check_block_copies,
    "scale": check_scale,
    "linear by head": partial(check_linear_by_head, height=70, heads=3, outputs=37, inputs=20),
    "linear by head, int8": partial(check_linear_by_head, height=3, heads=2, outputs=16, inputs=70, int8=True),
    **{f"experts, {name}": partial(check_experts, **case) for name, case in EXPERTS.items()},
    **{
        f"attention, {name}": partial(check_attention, tokens_per_block=16, **SHORT, **case)
        for name, case in ATTENTION_KINDS.items()
    },
    "attention across splits, sinks": partial(
        check_attention,
        feature="sinks",
        heads=2,
        kv_heads=1,
        size=16,
        tokens_per_block=16,
        window=None,
        **ACROSS_SPLITS,
    ),
    "attention across splits, latent": partial(
        check_attention, tokens_per_block=16, **ACROSS_SPLITS, **ATTENTION_KINDS["latent"] | {"heads": 2}
    ),
    **{
        f"long contexts, {name}": partial(check_long_contexts, heads=4, kv_heads=2, size=32, **case)
        for name, case in {
            "decoding": {"contexts": (2400, 20, 257, 512), "counts": (1, 1, 1, 1)},
            "mixed": {"contexts": (1100, 700, 9, 300), "counts": (1, 5, 9, 1)},
            "short": {"contexts": (300, 9), "counts": (1, 3)},
            "window": {"contexts": (1300, 770, 30), "counts": (3, 1, 1), "window": 600},
        }.items()
    },
    **{
        f"{activation.name}{', gated' * gated}": partial(check_activation, activation=activation, gated=gated)
        for activation in Activation
        for gated in (False, True)[: 1 + (activation <= Activation.GELU)]
    },
    **{
        f"norm of {width}, {count} updates": partial(check_add_norm, width=width, centered=centered, num_updates=count)
        for width, centered, count in [(5, True, 0), (64, False, 1), (100, True, 3), (4096, False, 2)]
    },
    "norm of a normed update": partial(check_add_norm, width=1152, centered=False, num_updates=1, num_norms=2),
    "norm of 3 normed updates": partial(check_add_norm, width=100, centered=True, num_updates=3, num_norms=2),
    "norm of a wide row": partial(check_add_norm, width=12288, centered=True, num_updates=1, num_norms=2),
    **{
        f"attention, {feature}": partial(
            check_attention, feature=feature, heads=6, kv_heads=2, size=20, tokens_per_block=5, **SHORT
        )
        for feature in FEATURES
    },
    **{
        f"attention, {heads} heads of {size}": partial(
            check_attention, feature="rope", heads=heads, kv_heads=1, size=size, tokens_per_block=24, **SHORT
        )
        for heads, size in [(1, 8), (14, 80), (71, 16), (2, 256), (2, 512)]
    },
    **{
        f"attention across splits, window {window}": partial(
            check_attention,
            feature="plain",
            heads=1,
            kv_heads=1,
            size=64,
            tokens_per_block=16,
            window=window,
            **ACROSS_SPLITS,
        )
        for window in (None, 200)
    },
}
IN_FLOAT32 = {
    **{f"route, {kind}": partial(check_route, kind=kind) for kind in ROUTERS},
    "route, 8 of 160": partial(check_route, kind="groups", num_experts=160, top_k=8),
    "route, odd logits": check_route_of_odd_logits,
    **{
        f"sample {i}": partial(check_sample, settings=settings, count=12, size=1003)
        for i, settings in enumerate(SAMPLING_ROWS)
    },
    **{
        f"sample {i}, several chunks": partial(check_sample, settings=SAMPLING_ROWS[i], count=3, size=9011)
        for i in (1, 4, 7, 8)
    },
    "sample, a wide top-k": partial(check_sample, settings=SamplingRow(top_k=5000, top_p=0.3), count=3, size=9011),
    "sample, many ties": check_more_ties_than_a_shortlist_holds,
    "sample, ties": check_ties_at_the_boundary,
    **{f"no softmax, top-k {k}": partial(check_logits_without_a_softmax, top_k=k) for k in (0, 1)},
    **{
        f"top {k} of {n}": partial(check_log_softmax_and_top_k, k=k, size=n) for k, n in [(1, 9), (8, 9000), (300, 203)]
    },
}
# Real models' shapes. The 8B's pool has more than 2**31 elements, and the sequences lie in its last blocks.
AT_FULL_SIZE = {
    **{name: partial(check_trial, trial=trial) for name, trial in REAL_RECURRENT_TRIALS.items()},
    "linear, 8B MLP": partial(check_linear, height=300, outputs=4096, inputs=14336),
    "experts, 30B-A3B": partial(check_experts, height=20, hidden=2048, inner=768, num_experts=16, top_k=8),
    "attention, DeepSeek's latent": partial(
        check_attention, feature="rope", heads=16, kv_heads=1, size=64, latent_size=512, tokens_per_block=16, **SHORT
    ),
    "attention, 8B heads": partial(
        check_attention,
        feature="rope",
        heads=32,
        kv_heads=8,
        size=128,
        tokens_per_block=16,
        num_blocks=140_000,
        **ACROSS_SPLITS,
    ),
    "long contexts, 8B heads": partial(
        check_long_contexts, heads=32, kv_heads=8, size=128, contexts=(32_768, *range(100, 140)), counts=(1,) * 41
    ),
    **{
        f"sample {i}, 8B": partial(check_sample, settings=SAMPLING_ROWS[i], count=8, size=128_256)
        for i in (0, 1, 4, 7, 8)
    },
}
CHECKS = IN_ANY_TYPE | IN_FLOAT32 | AT_FULL_SIZE
