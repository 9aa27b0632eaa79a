"""Configs, requests, results and stats as data: defaults, older forms, validation, pickling and JSON."""

import json
import math
import pickle
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch

import tokenloom as tl
from tokenloom.api.validation import Validated
from tokenloom.bindings import executor as upstream

Range = tl.KvCacheRetentionConfig.TokenRangeRetentionConfig
GuideType = tl.GuidedDecodingParams.GuideType


def callback(*_):
    pass


def test_import_loads_neither_torch_nor_mpi():
    code = "import sys, tokenloom; assert not {'torch', 'mpi4py', 'numba', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_upstream_names_are_in_both_modules():
    assert all(getattr(tl, name) is getattr(upstream, name) for name in upstream.__all__)


def test_the_porting_guide_has_every_name():
    guide = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/porting.md").read_text()))
    classes = [getattr(upstream, name) for name in upstream.__all__]
    methods = {name for name in vars(tl.Executor) if not name.startswith("_")}
    main = tl.ExecutorConfig, tl.KvCacheConfig, tl.SchedulerConfig, tl.ParallelConfig, tl.SamplingConfig
    fields = {name for kind in (*main, tl.OutputConfig, tl.Request) for name in kind.__struct_fields__}
    assert all(kind in classes for kind in main)
    assert (set(upstream.__all__) | methods | fields) - guide == set()


def test_defaults():
    config, cache, request = tl.ExecutorConfig(), tl.KvCacheConfig(), tl.Request([1], 2)
    assert (config.max_beam_width, config.iter_stats_max_iterations, config.request_stats_max_iterations) == (
        1,
        1000,
        0,
    )
    assert (config.enable_chunked_context, config.normalize_log_probs) == (True, False)
    assert (config.batching_type, config.max_batch_size, config.parallel_config) == (
        tl.BatchingType.INFLIGHT,
        None,
        None,
    )
    assert (config.max_seq_idle_microseconds, config.gpu_weights_percent) == (180_000_000, 1.0)
    assert config.scheduler_config.capacity_scheduler_policy == tl.CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    assert (cache.enable_block_reuse, cache.enable_partial_reuse, cache.copy_on_partial_reuse) == (True, True, True)
    assert (cache.max_tokens, cache.free_gpu_memory_fraction, cache.event_buffer_max_size) == (None, None, 0)
    assert (request.streaming, request.priority, request.end_id) == (False, 0.5, None)
    assert request.request_type == tl.RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION
    assert [getattr(request.sampling_config, name) for name in tl.SamplingConfig.__struct_fields__] == [1] + [None] * 19
    assert not any(getattr(request.output_config, name) for name in tl.OutputConfig.__struct_fields__)
    assert tl.KvCacheRetentionConfig([]).decode_retention_priority == 35


def test_the_thirteen_values_that_tgi_passes():
    config = tl.SamplingConfig(1, 40, 0.9, None, None, None, 2**64 - 1, 0.7, None, None, 1.1, None, 0.2)
    named = {"top_k": 40, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
    assert config == tl.SamplingConfig(seed=2**64 - 1, **named)


def test_older_positional_orders():
    request = tl.Request([1], 2, True, tl.SamplingConfig(), tl.OutputConfig(), 3, 4, [[5]], [[6]], *[None] * 4, "name")
    assert (request.streaming, request.end_id, request.pad_id) == (True, 3, 4)
    assert (request.bad_words, request.stop_words, request.logits_post_processor_name) == ([[5]], [[6]], "name")

    first = 2, tl.SchedulerConfig(), tl.KvCacheConfig(), True, True, 10, 10, tl.BatchingType.INFLIGHT
    parallel = tl.ParallelConfig(device_ids=[0])
    early = tl.ExecutorConfig(*first, parallel, tl.PeftCacheConfig(), {"a": callback})
    later = tl.ExecutorConfig(*first, None, None, parallel, tl.PeftCacheConfig(), {"a": callback}, None)
    today = tl.ExecutorConfig(*first, None, None, parallel, None, tl.LogitsPostProcessorConfig({"a": callback}))
    assert early == later == today


def test_older_spellings():
    sampling = tl.SamplingConfig(random_seed=1, min_length=2)
    assert (sampling.seed, sampling.min_tokens, sampling.random_seed) == (1, 2, 1)
    sampling.random_seed = 5
    assert sampling.seed == 5
    assert tl.SamplingConfig(random_seed=1, seed=2).seed == 2
    assert tl.Request(input_token_ids=[1], max_new_tokens=3).max_tokens == 3
    assert tl.Request([1], 3, type=tl.RequestType.REQUEST_TYPE_CONTEXT_ONLY).request_type == 1
    assert tl.SchedulerConfig(policy=tl.SchedulerPolicy.MAX_UTILIZATION).capacity_scheduler_policy == 0
    assert tl.KvCacheConfig(max_attention_window=8).window_of(3) == 8
    drafting = tl.Request([1], 3, speculative_decoding_config=tl.SpeculativeDecodingConfig([4, 5]))
    assert drafting.external_draft_tokens_config == tl.ExternalDraftTokensConfig([4, 5])

    config = tl.ExecutorConfig()
    config.logits_post_processor_map, config.logits_post_processor_batched = {"a": callback}, callback
    assert config.logits_post_processor_config == tl.LogitsPostProcessorConfig({"a": callback}, callback)
    assert config.logits_post_processor_map == {"a": callback}


def test_numpy_and_torch_values_become_plain():
    request = tl.Request(np.arange(3), np.int64(4), streaming=1, stop_words=[torch.tensor([1, 2])], end_id=np.int32(2))
    assert request == tl.Request([0, 1, 2], 4, streaming=True, stop_words=[[1, 2]], end_id=2)
    assert tl.SamplingConfig(temperature=np.float32(0.5)).temperature == 0.5
    assert tl.ExecutorConfig(dtype=torch.bfloat16, device=torch.device("cpu")).dtype == "bfloat16"


FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "length_penalty",
)


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in FLOATS for value in (math.nan, math.inf, -math.inf, 1e39, "1")]
    + [("seed", 2**64), ("seed", -1), ("top_k", -1), ("top_k", 1.5), ("top_p", 0), ("temperature", -1)]
    + [("beam_width", 0), ("beam_width", 1025), ("repetition_penalty", 0), ("top_p_decay", 0), ("min_tokens", -1)]
    + [("num_return_sequences", 0)],
)
def test_poison_values_are_refused_by_name(name, value):
    with pytest.raises(tl.InvalidArgumentError, match=re.escape(f"SamplingConfig.{name}={value!r}")):
        tl.SamplingConfig(**{name: value})
    config = tl.SamplingConfig()
    with pytest.raises(RuntimeError, match=name):
        setattr(config, name, value)
    assert config == tl.SamplingConfig()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: tl.Request([], 1), "input_token_ids"),
        (lambda: tl.Request("text", 1), "input_token_ids"),
        (lambda: tl.Request([1], 0), "max_tokens"),
        (lambda: tl.Request([1], 1, stop_words=[[]]), "stop_words"),
        (lambda: tl.Request([1], 1, embedding_bias=torch.zeros(2, 2)), "embedding_bias"),
        (lambda: tl.Request([1], 1, logits_post_processor=callback, logits_post_processor_name="a"), "either"),
        (
            lambda: tl.Request(
                [1], 1, False, tl.SamplingConfig(2), guided_decoding_params=tl.GuidedDecodingParams(GuideType.JSON)
            ),
            "beam_width=2",
        ),
        (lambda: tl.SamplingConfig(2, num_return_sequences=3), "num_return_sequences"),
        (lambda: tl.KvCacheConfig(free_gpu_memory_fraction=1), "free_gpu_memory_fraction"),
        (lambda: tl.KvCacheConfig(max_tokens=0), "max_tokens"),
        (lambda: tl.KvCacheRetentionConfig([Range(0, 64, 80), Range(60, 100, 10)]), "overlap"),
        (lambda: tl.KvCacheRetentionConfig([Range(0, None, 80), Range(60, 100, 10)]), "overlap"),
        (lambda: tl.GuidedDecodingParams(GuideType.JSON_SCHEMA), "needs a guide"),
        (lambda: tl.ExecutorConfig(kv_cache_config=tl.SchedulerConfig()), "kv_cache_config"),
        (lambda: tl.SamplingParams(stop=[""]), "stop"),
        (lambda: tl.SamplingParams(repetition_penalty=0), "repetition_penalty"),
    ],
)
def test_constructors_refuse(make, named):
    with pytest.raises(tl.InvalidArgumentError, match=named):
        make()


def test_misspelt_and_read_only_fields_are_not_set():
    with pytest.raises(TypeError, match="topk"):
        tl.SamplingConfig(topk=3)
    with pytest.raises(AttributeError, match="topk"):
        tl.SamplingConfig().topk = 3
    with pytest.raises(AttributeError, match="read-only"):
        tl.Request([1], 1).max_tokens = 3


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"batching_type": tl.BatchingType.STATIC}, "batching_type"),
        ({"kv_cache_config": tl.KvCacheConfig(sink_token_length=4)}, "sink_token_length"),
        ({"decoding_config": tl.DecodingConfig(tl.DecodingMode.Lookahead())}, "Lookahead"),
        ({"medusa_choices": [[0]]}, "medusa_choices"),
        ({"debug_config": tl.DebugConfig(debug_output_tensors=True)}, "debug_output_tensors"),
        (
            {"parallel_config": tl.ParallelConfig(orchestrator_config=tl.OrchestratorConfig(spawn_processes=False))},
            "spawn",
        ),
        ({"additional_model_outputs": [tl.AdditionalModelOutput("x")]}, "additional_model_outputs"),
        ({"device": "mps"}, "device"),
    ],
)
def test_unbuilt_options_can_be_set_but_not_used(fields, named):
    config = tl.ExecutorConfig(**fields)
    with pytest.raises(tl.UnsupportedError, match=named):
        tl.Executor("never-loaded", tl.ModelType.DECODER_ONLY, config)


def test_engine_constructors_say_what_to_pass():
    for arguments in (b"engine", "{}", tl.ModelType.DECODER_ONLY, tl.ExecutorConfig()), ("enc", "dec", 2, None):
        with pytest.raises(tl.ModelError, match="Hugging Face"):
            tl.Executor(*arguments)


def test_configs_results_and_metrics_pickle():
    retention = tl.KvCacheRetentionConfig([Range(0, 4, 80, timedelta(seconds=1))], 10)
    values = [
        tl.ExecutorConfig(
            2, max_batch_size=3, parallel_config=tl.ParallelConfig(), decoding_mode=tl.DecodingMode.TopK()
        ),
        tl.ExecutorConfig(logits_post_processor_map={"a": callback}, debug_config=tl.DebugConfig()),
        tl.Request([1], 2, sampling_config=tl.SamplingConfig(top_k=3), kv_cache_retention_config=retention),
        tl.SamplingParams(stop="a"),
        tl.RequestPerfMetrics(first_iter=3),
        tl.IterationStats(iter=4, kv_cache_stats=tl.KvCacheStats(8)),
    ]
    for value in values:
        assert pickle.loads(pickle.dumps(value)) == value
        assert not isinstance(value, Validated) or value.snapshot() == value

    result = tl.Result()
    result.is_final, result.output_token_ids, result.context_logits = True, [[1, 2]], torch.ones(2, 3)
    response = pickle.loads(pickle.dumps(tl.Response(7, result, client_id=9)))
    assert (response.request_id, response.client_id, response.result.output_token_ids) == (7, 9, [[1, 2]])
    assert torch.equal(response.result.context_logits, torch.ones(2, 3))


def test_reading_the_absent_half_of_a_response_raises():
    failed, answered = tl.Response(1, error_msg="why"), tl.Response(1, result=tl.Result())
    assert (failed.has_error(), answered.has_error()) == (True, False)
    with pytest.raises(RuntimeError, match="why"):
        _ = failed.result
    with pytest.raises(RuntimeError, match="no error"):
        _ = answered.error_msg


def test_stats_as_json():
    stats = json.loads(tl.IterationStats(iter_latency_ms=1.5, num_active_requests=2).to_json_str())
    assert (stats["iterLatencyMS"], stats["numActiveRequests"], stats["kvCacheStats"]) == (1.5, 2, None)
    per_request = [tl.RequestStats(id=1, stage=tl.RequestStage.CONTEXT_IN_PROGRESS)]
    (first,) = json.loads(tl.RequestStatsPerIteration(3, per_request).to_json_str())["requestStats"]
    assert (first["stage"], first["disServingStats"], first["numGeneratedTokens"]) == ("CONTEXT_IN_PROGRESS", None, 0)


def test_enums_and_decoding_modes_read_as_upstream():
    assert (f"{tl.FinishReason.LENGTH}", int(tl.FinishReason.LENGTH)) == ("FinishReason.LENGTH", 3)
    mode = tl.DecodingMode.TopKTopP()
    assert (mode.name, mode.isTopK(), mode.isTopKandTopP(), mode.isLookahead()) == ("TopKTopP", True, True, False)
