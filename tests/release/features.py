"""The features, the pairs of them that do not go together, and the set-ups in which all other pairs are tried.

To add a feature, give it a line below. `test_pairs.py` then names any pair that still lacks a set-up.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import tokenloom as tl

from pair_references import GUESS, GUIDE, WINDOW, nudge

CHUNK = 12  # shorter than any prompt
EVICTING = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION)


class Feature(NamedTuple):
    """Says how a feature is turned on, and how it shows. One without settings is up to the model or to the test."""

    word: str = ""  # a pattern for its name in an error
    settings: dict | None = None  # each goes to the config that has it
    shows: Callable | None = None  # whether a `Run` has used it, if the log probs cannot tell


OF_REQUESTS = {
    "beams": Feature("beam_width", {"beam_width": 2, "top_k": None}),
    "several sequences": Feature("num_return_sequences", {"num_return_sequences": 2}),
    "a guide": Feature("guided_decoding_params", {"guided_decoding_params": GUIDE}),
    "a callback": Feature("logits_post_processor", {"logits_post_processor": nudge}),
    "an external draft": Feature(
        "external_draft_tokens_config",
        {"external_draft_tokens_config": tl.ExternalDraftTokensConfig(GUESS)},
        lambda run: run.steps_saved("a guide", "an external draft", within=2),  # too early for prompt lookup
    ),
    "an adapter": Feature("adapter"),
    "pooling": Feature("pool|embeddings", {"pooling_config": tl.PoolingConfig()}),
}
# These decide when and where a token is computed, and must not change a bit of it.
OF_SCHEDULING = {
    "reuse": Feature(
        settings={"enable_block_reuse": True},
        shows=lambda run: any(each.kv_cache_stats.reused_blocks for each in run.stats),
    ),
    "pauses": Feature(
        settings={"max_tokens": 68, "scheduler_config": EVICTING},  # room for one beam search, and little more
        shows=lambda run: any(each.num_paused_requests for each in run.batches),
    ),
    "chunks": Feature(
        settings={"max_num_tokens": CHUNK},
        shows=lambda run: max(each.num_ctx_tokens for each in run.batches) <= CHUNK,
    ),
    "prompt lookup": Feature(settings={"prompt_lookup_tokens": 4}, shows=lambda run: run.steps_saved("a guide")),
    "a draft model": Feature(
        "draft_model", shows=lambda run: run.steps_saved() and any(each.draft_overhead for each in run.drafts)
    ),
    "pipeline stages": Feature("pipeline_parallel_size", {"pipeline_parallel_size": 2}),
    "restarts": Feature(),
    "weight updates": Feature(),
    "sleep": Feature(),
}
# These do change the bits. Through transformers there are none to compare, so activations stay as exact as it has them.
OF_ARITHMETIC = {
    "a window": Feature("max_attention_window", {"max_attention_window": WINDOW}),
    "tensor parallelism": Feature("tensor_parallel_size", {"tensor_parallel_size": 2}),
    "transformers' code": Feature("transformers", {"model_impl": "transformers", "activation_dtype": "float32"}),
}
OF_FAMILIES = {
    "experts": Feature(),
    "latent attention": Feature("deepseek"),
    "recurrent layers": Feature("linear_attention|qwen35"),
    "T5": Feature("encoder|t5"),
    "an encoder": Feature("encoder|bert"),
}
CHECKPOINTS = ["GPTQ", "AWQ", "compressed-tensors", "FP8", "NVFP4", "MXFP4"]
STORED = dict.fromkeys(CHECKPOINTS, Feature("quantised")) | {"GGUF": Feature("(?i)gguf")}
AT_LOAD = {name: Feature(settings={"quantization": name}) for name in ("int8", "int4")}
FORMATS = AT_LOAD | STORED
FEATURES = OF_FAMILIES | FORMATS | OF_ARITHMETIC | OF_SCHEDULING | OF_REQUESTS

# A set-up gets the first family that has all that it asks for.
FAMILIES = {
    "llama": set(),
    "qwen3_moe": {"experts"},
    "deepseek_v3": {"experts", "latent attention"},
    "qwen3_5_moe_text": {"experts", "recurrent layers"},
    "t5": {"T5"},
    "bert": {"an encoder"},
}


def pairs_in(features):
    return set(map(frozenset, combinations(features, 2)))


def pairs_of(table):
    return {frozenset([one, other]) for one, others in table.items() for other in others}


GENERATING = ["beams", "several sequences", "a guide", "a callback", "an external draft"]
REFUSED = pairs_of(
    {
        "beams": ["a guide", "an external draft"],
        "pooling": GENERATING,
        "T5": ["pipeline stages", "a window", "a draft model", "an adapter", "pooling"],
        "an encoder": ["a window", "a draft model", "an adapter"],
        "transformers' code": [
            *("tensor parallelism", "pipeline stages", "pooling", "recurrent layers", "T5", "an encoder"),
            *STORED,
        ],
        "GGUF": ["latent attention", "recurrent layers", "T5", "an encoder", "pooling"],
    }
)
IMPOSSIBLE = {
    *pairs_in(STORED),  # a model's files have one format
    *pairs_in(AT_LOAD),  # and `quantization` has one value
    *pairs_in(OF_FAMILIES).difference(*map(pairs_in, FAMILIES.values())),  # no family has both
    *pairs_of({"an encoder": GENERATING}),  # it only pools
    *pairs_of({"an encoder": ["reuse", "pauses", "chunks", "prompt lookup"]}),  # a text takes one step, and is gone
}


def go_together(*features):
    return pairs_in(set(features)).isdisjoint(REFUSED | IMPOSSIBLE)


def just(*features):
    """Returns a set-up's name, and its features."""
    return ", ".join(features), frozenset(features)


def everything_with(*model, but=()):
    """Returns a set-up with each feature of an executor or of a request that this model can have."""
    others = {"a window", "tensor parallelism", *OF_SCHEDULING, *OF_REQUESTS}.difference(but)
    fitting = [each for each in others if go_together(each, *model)]
    return f"{', '.join(model)}, and everything", frozenset([*model, *fitting])


def in_each_format(*features):
    return [just(format, *features) for format in FORMATS if go_together(format, *features)]


# By name: the features that are on together. Each format and each kind of model meets everything once, which takes
# several seconds. A format meets the other kinds of model in small set-ups.
SET_UPS = dict(
    [
        everything_with("int8", "experts", "recurrent layers"),
        everything_with("int4"),
        everything_with("GPTQ", "experts", "latent attention"),
        everything_with("AWQ"),
        everything_with("compressed-tensors"),
        everything_with("FP8"),
        everything_with("NVFP4"),
        everything_with("MXFP4"),
        everything_with("GGUF", "experts", but=["weight updates"]),  # after an update it would be floats
        everything_with("T5"),
        everything_with("an encoder"),
        everything_with("transformers' code", "experts", "latent attention"),
        just("GGUF", "weight updates"),
        *(just(stored, at_load, "chunks") for stored in STORED for at_load in AT_LOAD),
        *in_each_format("transformers' code"),
        *in_each_format("experts", "latent attention", "chunks"),
        *in_each_format("experts", "recurrent layers", "chunks"),
        *in_each_format("T5", "chunks"),
        *in_each_format("an encoder", "pooling"),
    ]
)
