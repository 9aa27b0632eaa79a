"""`tensorrt_llm.LLM` takes TensorRT-LLM's keywords, with their meanings, and Tokenloom's own `LLM` the commonest."""

import json

import pydantic
import pytest
import torch
from transformers import AutoTokenizer

import tokenloom as tl
from tokenloom.bindings.upstream import llm_options
from tokenloom.bindings.upstream.llm import LLM, LoRARequest
from tokenloom.bindings.upstream.sampling_params import GuidedDecodingParams, LogitsProcessor, SamplingParams

from helpers import assert_matches_reference, prompt_of, reference_logits, request, run, wait_until

PROMPT = "The sea is"


def force_seven_in_all(request_ids, logits, ids, stream, client_ids):
    for each in logits:
        each[..., 7] += 100


@pytest.fixture(scope="module")
def llm(wordy):
    options = {"dtype": "auto", "trust_remote_code": True, "backend": "pytorch", "enable_chunked_prefill": False}
    with LLM(
        wordy, AutoTokenizer.from_pretrained(wordy), batched_logits_processor=force_seven_in_all, **options
    ) as llm:
        yield llm


def tokens(llm, params=None, prompt=PROMPT, **keywords):
    return llm.generate(prompt, params, **keywords).outputs[0].token_ids


def by_executor(llm, max_tokens=32, **options):
    return run(llm.executor, request(llm.tokenizer.encode(PROMPT), max_tokens, **options)).output_token_ids


def test_the_default_is_32_greedy_tokens_and_a_temperature_samples(llm, wordy):
    result = llm.generate(inputs=PROMPT, sampling_params=SamplingParams(temperature=None, logprobs=True))
    (output,) = result.outputs
    log_probs = [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
    assert_matches_reference(wordy, result.prompt_token_ids, output.token_ids, log_probs)
    assert (output.length, result.prompt) == (32, PROMPT)
    assert tokens(llm) == tokens(llm, SamplingParams(temperature=2, top_p=0)) == output.token_ids
    assert [tokens(llm, SamplingParams(temperature=2, seed=1))] == by_executor(llm, temperature=2, top_p=1, seed=1)


def test_options_have_the_executors_meaning(llm):
    options = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.2, "temperature": 0.5, "seed": 2}
    options |= {"presence_penalty": -9, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2}
    assert [tokens(llm, SamplingParams(**options))] == by_executor(llm, **options)
    assert tokens(llm, SamplingParams(max_new_tokens=3, min_length=1, random_seed=1)) == tokens(llm)[:3]


@pytest.mark.parametrize("params_class", [SamplingParams, tl.SamplingParams])
def test_end_id_beams_unset_values_and_prompts_of_ids(llm, params_class):
    ids, greedy = llm.tokenizer.encode(PROMPT), tokens(llm)
    assert params_class(temperature=None, top_p=None, n=1) == params_class()
    ended = llm.generate({"prompt_token_ids": ids}, params_class(end_id=greedy[3], top_k=1)).outputs[0]
    assert (ended.token_ids, ended.finish_reason) == (greedy[: greedy.index(greedy[3])], "stop")
    beams = params_class(max_tokens=5, n=2, best_of=4, use_beam_search=True, length_penalty=0)
    (result,) = llm.generate([{"prompt": PROMPT}], beams)
    assert [each.token_ids for each in result.outputs] == by_executor(llm, 5, beam_width=4)[:2]
    assert tokens(llm, params_class(max_tokens=5, use_beam_search=True)) == greedy[:5]


def test_best_of_keeps_the_likeliest_samples(llm):
    drawn = llm.generate(PROMPT, SamplingParams(4, temperature=1, seed=0, n=5, logprobs=0)).outputs
    kept = llm.generate(PROMPT, SamplingParams(4, temperature=1, seed=0, n=2, best_of=5)).outputs
    best = sorted(drawn, key=lambda output: -output.cumulative_logprob)[:2]
    assert [(x.index, x.token_ids, x.logprobs) for x in kept] == [(i, x.token_ids, None) for i, x in enumerate(best)]


def test_bans_biases_and_processors(llm):
    class Force(LogitsProcessor):
        def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
            assert stream_ptr is None
            logits[:, :, 9] += 100

    first, bias = tokens(llm)[0], torch.zeros(llm.executor.model_info.vocab_size).index_fill(0, torch.tensor(8), 100)
    assert [tokens(llm, SamplingParams(bad_token_ids=[first]))] == by_executor(llm, bad_words=[[first]])
    assert tokens(llm, SamplingParams(2, embedding_bias=bias)) == [8, 8]
    assert 8 not in tokens(llm, SamplingParams(2, embedding_bias=bias, bad=llm.tokenizer.decode([8])))
    assert tokens(llm, SamplingParams(2, logits_processor=[Force()])) == [9, 9]
    assert tokens(llm, SamplingParams(2, apply_batched_logits_processor=True)) == [7, 7]


def test_guides(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        ok: bool

    def text(**guide):
        return llm.generate(PROMPT, SamplingParams(99, guided_decoding=GuidedDecodingParams(**guide))).outputs[0].text

    assert Answer.model_validate_json(text(json=Answer))
    assert json.loads(text(json={"const": 5})) == 5
    assert (text(regex="ab"), text(grammar='root ::= "cd"'), text(json_object=True)[0]) == ("ab", "cd", "{")


@pytest.mark.parametrize("streaming", [False, True])
def test_logits_log_probs_and_metrics(llm, wordy, streaming):
    asked = dict.fromkeys(["return_context_logits", "return_generation_logits", "return_perf_metrics"], True)
    result, diffs = llm.generate_async(PROMPT, SamplingParams(4, logprobs=1, prompt_logprobs=1, **asked), streaming), []
    for step in result:
        diffs += step.outputs[0].logprobs_diff
    (output,) = result.outputs
    expected = reference_logits(wordy, result.prompt_token_ids + output.token_ids)[:-1]
    assert torch.allclose(torch.cat([result.context_logits, output.generation_logits[1:]]), expected, atol=1e-3)
    assert (diffs, len(output.prompt_logprobs)) == (output.logprobs, 3)
    assert output.request_perf_metrics.last_iter == output.request_perf_metrics.first_iter + 3
    assert wait_until(llm.get_stats)[-1]["kvCacheStats"]["tokensPerBlock"] == 16


def test_truncation_salt_and_chats(llm):
    cut = llm.generate(PROMPT, SamplingParams(1, truncate_prompt_tokens=2))
    assert cut.prompt_token_ids == llm.tokenizer.encode(PROMPT)[-2:]
    params = SamplingParams(1, return_perf_metrics=True)
    results = [llm.generate(prompt_of(40), params, cache_salt="a")]
    results += llm.generate([prompt_of(40)] * 2, params, cache_salt=["a", "b"])
    reused = [each.outputs[0].request_perf_metrics.kv_cache_metrics.num_reused_blocks > 0 for each in results]
    assert reused == [False, True, False]
    chat = [{"role": "user", "content": "Hi"}]
    assert llm.chat(chat).outputs[0].text == llm.chat(chat, tl.SamplingParams(32, temperature=0)).outputs[0].text


def test_adapters_without_a_tokenizer(tiny, tiny_adapters, executor):
    adapter, drafts = tiny_adapters[0].config, llm_options.NGramDecodingConfig(max_draft_len=3, is_keep_all=True)
    options = {"lora_config": llm_options.LoraConfig(max_lora_rank=8, max_loras=2), "speculative_config": drafts}
    with LLM(tiny, skip_tokenizer_init=True, kv_cache_config={"max_tokens": 64}, **options) as llm:
        adapters = [None, LoRARequest("first", 1, str(adapter.path))]
        results = llm.generate([prompt_of(5)] * 2, params := SamplingParams(8, end_id=-1), lora_request=adapters)
        expected = [run(executor, request(prompt_of(5), lora_config=x)).output_token_ids[0] for x in (None, adapter)]
        assert [each.outputs[0].token_ids for each in results] == expected
        assert llm.generate_async(prompt_of(5), params, adapters[1]).result().outputs[0].token_ids == expected[1]
        assert (llm.tokenizer, llm.executor.model_info.max_seq_len <= 65) == (None, True)
        with pytest.raises(tl.ModelError, match="skip_tokenizer_init"):
            llm.generate("text")


@pytest.mark.parametrize("llm_class", [LLM, tl.LLM])
def test_an_unknown_keyword_gets_the_nearest_right_one(llm_class, tiny):
    for wrong, right in ("tensor_paralel_size", "tensor_parallel_size"), ("tokeniser", "tokenizer"):
        with pytest.raises(tl.InvalidArgumentError, match=f"{wrong}=2: .* The nearest is {right}$"):
            llm_class(tiny, **{wrong: 2})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_tokenlooms_llm_takes_the_parallel_sizes(llm, wordy, name):
    with tl.LLM(wordy, **{name: 2}) as spread:
        assert len(spread.executor.worker_pids) == 2
        assert tokens(spread, tl.SamplingParams(8, temperature=0)) == tokens(llm)[:8]


def test_what_is_not_built_is_refused_by_name(llm, wordy):
    calls = {
        "quant_config": lambda: LLM(wordy, quant_config=object()),
        "context_parallel_size=2": lambda: LLM(wordy, context_parallel_size=2),
        "load_format='dummy'": lambda: LLM(wordy, load_format="dummy"),
        "speculative_config": lambda: LLM(wordy, speculative_config=object()),
        "beam_width_array": lambda: SamplingParams(beam_width_array=[2]),
        "exclude_input_from_output": lambda: SamplingParams(exclude_input_from_output=False),
        "best_of=1": lambda: llm.generate(PROMPT, SamplingParams(n=2, best_of=1)),
        "best_of=2": lambda: llm.generate_async(PROMPT, SamplingParams(best_of=2, top_k=5), streaming=True),
        "structural_tag": lambda: tokens(llm, SamplingParams(guided_decoding=GuidedDecodingParams(structural_tag="a"))),
        "guided_regex": lambda: tokens(llm, SamplingParams(guided_decoding=GuidedDecodingParams("{}", regex="a"))),
        "multi_modal_data": lambda: llm.generate({"prompt": PROMPT, "multi_modal_data": {"image": []}}),
        "prompt=None": lambda: llm.generate_async(None),
        "sampling_params={": lambda: llm.generate(PROMPT, {"n": 1}, cache_salt="a"),
        "The nearest is sampling_params": lambda: llm.generate(PROMPT, sampling_param=None),
        "disaggregated_params": lambda: llm.generate(PROMPT, disaggregated_params=object()),
    }
    for name, call in calls.items():
        with pytest.raises(tl.InvalidArgumentError, match=name):
            call()
    with pytest.raises(AttributeError, match=r"does not mirror LLM\.save"):
        llm.save("engine")
