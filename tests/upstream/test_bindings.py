"""What TensorRT-LLM's own tests ask of the bindings' classes."""

import pickle

import pytest
import torch

import tokenloom.bindings.executor as trtllm

from helpers import bits_alone, prompt_of, request


def test_the_module_has_a_version_and_the_rarer_classes():
    output, info = trtllm.AdditionalOutput("top", torch.ones(2)), trtllm.SpeculativeDecodingFastLogitsInfo()
    info.draft_request_id, info.draft_participant_id = 3, 5
    assert (trtllm.__version__, output.name, output.output.tolist()) == ("1.2.0", "top", [1, 1])
    assert (info.draft_request_id, info.draft_participant_id) == (3, 5)


def test_a_backend_and_a_hit_rate_can_be_assigned_and_outlast_a_pickle():
    config, metrics = trtllm.ExecutorConfig(), trtllm.RequestPerfMetrics()
    config.backend, metrics.kv_cache_metrics.kv_cache_hit_rate = "pytorch", 0.25
    config, metrics = pickle.loads(pickle.dumps((config, metrics)))
    assert (config.backend, metrics.kv_cache_metrics.kv_cache_hit_rate) == ("pytorch", 0.25)


def test_position_deltas_may_be_a_tensor():
    assert trtllm.MropeConfig(torch.ones(1, 8), torch.tensor([-50])).mrope_position_deltas == -50


@pytest.mark.parametrize(
    ("name", "value", "mode"),
    [
        ("lookahead_decoding_config", trtllm.LookaheadDecodingConfig(3, 5, 7), "Lookahead"),
        ("medusa_choices", [[0, 0], [0, 1]], "Medusa"),
        ("eagle_config", trtllm.EagleConfig([[0, 0]]), "Eagle"),
    ],
)
def test_assigning_the_settings_of_a_decoding_mode_chooses_it(name, value, mode):
    setattr(config := trtllm.DecodingConfig(), name, value)
    assert config.decoding_mode == getattr(trtllm.DecodingMode, mode)()


def test_a_host_cache_and_an_empty_place_for_a_callback_change_no_result(tiny, solo):
    callbacks = trtllm.LogitsPostProcessorConfig(processor_map={"x": None})
    cache, requests = trtllm.KvCacheConfig(host_cache_size=1 << 30), [request(prompt_of(20))]
    config = trtllm.ExecutorConfig(kv_cache_config=cache, logits_post_processor_config=callbacks)
    with trtllm.Executor(tiny, trtllm.ModelType.DECODER_ONLY, config) as executor:
        assert bits_alone(executor, requests) == bits_alone(solo, requests)
        with pytest.raises(ValueError, match="logits_post_processor_name='x'"):
            executor.enqueue_request(request(prompt_of(3), logits_post_processor_name="x"))
