"""Each input of TensorRT-LLM's three models is obeyed or refused by name, in every way of calling them."""

import re

import numpy as np
import pytest
import torch
from tritonclient.utils import InferenceServerException

import tokenloom as tl

from adapters import as_tensorrt_llm, save_adapter
from helpers import DISTILGPT2, run, tiny_model
from kserve_calls import WAYS, call, client_inputs, connect, either_protocol, one_row, prepared
from servers import PROMPT, greedy, greedy_ids, serve, tokenizer

TEXT = {"text_input": PROMPT, "max_tokens": 4, "exclude_input_in_output": True}
every_way = pytest.mark.parametrize("way", WAYS)
MATRIX = np.ones((2, 3), np.float16)
ADAPTER = {"lora_weights": MATRIX, "lora_config": [[1, 0, 1], [3, 0, 1]]}

# In each, the first input is the one that the error must name.
UNBUILT = [
    {"prompt_embedding_table": MATRIX},
    {"prompt_vocab_size": 2},
    {"prompt_table_extra_id": 1},
    {"prompt_table_extra_ids": [1, 1]},
    {"image_input": MATRIX},
    {"image_bytes_input": MATRIX.astype(np.uint8)},
    {"image_url_input": "cat.png"},
    {"video_bytes_input": MATRIX.astype(np.uint8)},
    {"encoder_input_features": MATRIX},
    {"encoder_output_lengths": 2},
    {"cross_attention_mask": MATRIX.astype(bool)},
    {"skip_cross_attn_blocks": True},
    {"mrope_rotary_cos_sin": [1.0, 0.0]},
    {"mrope_position_deltas": np.ones(1, np.int64)},
    {"context_phase_params": np.ones(2, np.uint8)},
    {"draft_logits": MATRIX.astype(np.float32)},
    {"use_draft_logits": True},
    {"lookahead_window_size": 7, "lookahead_ngram_size": 7, "lookahead_verification_set_size": 7},
]
BAD_IN_ALL = [
    {"lora_task_id": 77},
    {"lora_weights": MATRIX},
    {"lora_config": [[1, 0, 1]], "lora_weights": MATRIX, "lora_task_id": 77},
    {"lora_config": None, "lora_task_id": 77} | ADAPTER,  # it is another model's
    {"guided_decoding_guide_type": "structural_tag", "guided_decoding_guide": "{}"},
    {"guided_decoding_guide_type": "regex"},
    {"guided_decoding_guide": "a+"},
    {"guided_decoding_guide": "{}", "guided_decoding_guide_type": "json"},
    {"guided_decoding_guide": "a" * 2**18 + "a", "guided_decoding_guide_type": "regex"},
    {"guided_decoding_guide": "a+", "guided_decoding_guide_type": "regex", "beam_width": 2},
    {"top_k": 1, "runtime_top_k": 2},
    {"runtime_top_p_decay": 2.0},
    {"end_id": 50257},
    {"num_return_sequences": 257},
    {"retention_token_range_ends": [1, 2], "retention_token_range_starts": [0]},
    {"retention_token_range_starts": list(range(65))},
    {"retention_decode_priority": 101},
    {"retention_decode_duration_ms": -2},
    {"return_generation_logits": True, "num_return_sequences": 20},  # the reply would be too large
    {"return_context_logits": True, "num_return_sequences": 20},
]
BAD_IN_TEXT = [
    {"embedding_bias_words": ["a"]},
    {"embedding_bias_weights": [1.0]},
    {"embedding_bias_words": ["a"] * 1025, "embedding_bias_weights": [1.0] * 1025},
    {"decoder_text_input": "a"},
    {"draft_input_ids": [1]},
    {"bad_words_list": [[1], [1]]},
]
BAD_IN_IDS = [
    {"input_ids": [1, 2, 3, 4, 50257]},
    {"input_lengths": 6},
    {"request_output_len": 1020},
    {"draft_input_ids": [-1]},
    {"draft_input_ids": [1] * 1024},
    {"draft_input_ids": [1], "beam_width": 2},
    {"decoder_input_ids": [1]},
    {"embedding_bias": [1.0, 2.0]},
    {"stop_words_list": [[1], [2]]},
    {"stop_words": ["a"]},
]


def assert_refused(server, way, model, base, changes):
    for change in changes:
        with pytest.raises(InferenceServerException, match=next(iter(change))) as error:
            call(server, way, model, base | change)
        assert error.value.status() in (None, "400", "StatusCode.INVALID_ARGUMENT"), change


@pytest.mark.parametrize("way", [x if x == "generate" else pytest.param(x, marks=pytest.mark.slow) for x in WAYS])
def test_what_is_not_built_or_is_bad_is_refused_by_name(gpt2_server, way):
    assert_refused(gpt2_server, way, "ensemble", TEXT, UNBUILT + BAD_IN_ALL + BAD_IN_TEXT)
    assert_refused(gpt2_server, way, "tensorrt_llm", client_inputs(), UNBUILT + BAD_IN_ALL + BAD_IN_IDS)


def test_generate_refuses_another_forms_constraint_and_ignores_other_keys(gpt2_server):
    old = {"INPUT_0": PROMPT, "INPUT_1": 1}
    assert_refused(gpt2_server, "generate", "ensemble", old, [{"lora_task_id": 77}, {"stop_words": "a"}])
    nested = gpt2_server.post("/v2/models/ensemble/generate", TEXT | {"parameters": {"lora_task_id": 77}})
    assert nested.status_code == 400 and "'lora_task_id' holds 77" in nested.json()["error"]
    outputs = call(gpt2_server, "generate", "ensemble", old | {"stream": True, "accumulate_tokens": True, "pad_id": 2})
    assert outputs["OUTPUT_0"] == [PROMPT + greedy(count=1)]


def test_generate_takes_the_spellings_that_people_send(gpt2_server):
    def text(**changes):
        return call(gpt2_server, "generate", "ensemble", TEXT | changes)["text_output"]

    assert text(stop=[greedy(count=2)]) == [greedy(count=2)]
    assert text(lora_task_id=0, early_stopping=1) == [greedy(count=4)]
    assert text(top_k=50, random_seed=0, seed=2) == text(top_k=50, seed=2) != text(top_k=50, seed=0)


@pytest.mark.parametrize("way", ["grpc", "generate"])
def test_inputs_that_are_off_or_only_tune_speed_change_nothing(gpt2_server, way):
    off = {"prompt_vocab_size": 0, "use_draft_logits": False, "decoder_text_input": "", "beam_width": 0}
    off |= {"guided_decoding_guide_type": "", "embedding_bias_words": "", "num_draft_tokens": 4, "pad_id": 2}
    ranges = {"starts": [0, 2], "ends": [2, -1], "priorities": [0, 100], "durations_ms": [-1, 10]}
    off |= {f"retention_token_range_{name}": x for name, x in ranges.items()} | {"retention_decode_priority": 0}
    assert call(gpt2_server, way, "tensorrt_llm_bls", TEXT | off)["text_output"] == [greedy(count=4)]


@every_way
def test_a_word_adds_its_weight_to_each_of_its_tokens(gpt2_server, way):
    bias = {"embedding_bias_words": [" cat", " dog", " cat"], "embedding_bias_weights": [40.0, 60.0, 40.0]}
    assert call(gpt2_server, way, "ensemble", TEXT | bias | {"max_tokens": 2})["text_output"] == [" cat cat"]


@pytest.mark.slow
def test_a_guide_is_obeyed_in_every_way(gpt2_server):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"}
    (text,) = {call(gpt2_server, way, "ensemble", TEXT | guide)["text_output"][0] for way in WAYS}
    ids = call(gpt2_server, "grpc", "tensorrt_llm", client_inputs(**guide))["output_ids"]
    assert re.fullmatch("[0-9]{3}", text) and tokenizer().decode(ids) == PROMPT + text


def test_generate_obeys_a_guide(gpt2_server):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"}
    assert re.fullmatch("[0-9]{3}", call(gpt2_server, "generate", "ensemble", TEXT | guide)["text_output"][0])


@pytest.mark.slow
def test_every_type_of_guide_and_a_guide_that_does_not_compile(gpt2_server):
    def text(kind, guide=""):
        given = TEXT | {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide, "max_tokens": 8}
        return call(gpt2_server, "generate", "tensorrt_llm_bls", given)["text_output"][0]

    assert text("json").startswith("{")
    assert text("json_schema", '{"const": [1]}') == "[1]"
    assert text("ebnf_grammar", 'root ::= "yes"') == "yes"
    with pytest.raises(InferenceServerException, match="'guided_decoding_guide'"):
        text("regex", "(")


@pytest.mark.slow
def test_sampling_inputs_in_each_spelling_give_the_executors_own_ids(gpt2_server):
    prompt = tokenizer().encode(PROMPT)
    end_id = greedy_ids(PROMPT, 12)[1]
    decay = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.25, "top_p_reset_ids": 11}
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    beams = {"beam_width": 2, "beam_search_diversity_rate": 0.5, "early_stopping": False}
    cases = [  # the fields of SamplingConfig that have the inputs' names, those that do not, and the inputs for these
        ({"temperature": 1.5}, {"top_k": 40, "seed": 3}, {"runtime_top_k": 40, "random_seed": 3}),
        ({"seed": 3}, decay, {f"runtime_{name}": x for name, x in decay.items()}),
        ({"top_p": 0.75, "min_p": 0.125, "seed": 4, "min_tokens": 8}, {}, {}),
        (penalties | {"prompt_ignore_length": 2, "no_repeat_ngram_size": 1}, {"min_tokens": 8}, {"min_length": 8}),
        (beams, {"length_penalty": 2.0}, {"len_penalty": 2.0}),
    ]
    with tl.Executor(DISTILGPT2, executor_config=tl.ExecutorConfig(2)) as executor:
        for same, fields, inputs in cases:
            request = tl.Request(prompt, 8, sampling_config=tl.SamplingConfig(**same, **fields), end_id=end_id)
            best = run(executor, request).output_token_ids[0]
            given = same | inputs | {"end_id": end_id}
            outputs = call(gpt2_server, "grpc", "tensorrt_llm", given | {"input_ids": prompt, "request_output_len": 8})
            assert outputs["output_ids"][: outputs["sequence_length"][0]] == best
            outputs = call(gpt2_server, "generate", "ensemble", given | {"text_input": PROMPT, "max_tokens": 8})
            assert outputs["text_output"][0] == tokenizer().decode(best)


@pytest.mark.slow
def test_adapters_match_peft_and_no_client_can_replace_the_operators(wordy, tmp_path):
    def adapter(task_id):
        """Returns an adapter's folder, its two tensors, and PEFT's ids with it."""
        saved = save_adapter(
            tiny_model(vocab_size=50304), tmp_path / str(task_id), task_id, target_modules=list(modules)
        )
        ids = saved.model.generate(torch.tensor([given["input_ids"]]), max_new_tokens=8, do_sample=False)[0].tolist()
        lora = as_tensorrt_llm(task_id, saved.model, modules)
        return saved.config.path, {"lora_weights": lora.weights.half().numpy(), "lora_config": lora.config.numpy()}, ids

    def ids(task_id, way="grpc", **tensors):
        return call(server, way, "tensorrt_llm", given | tensors | {"lora_task_id": task_id})["output_ids"]

    given, modules = client_inputs(), {"q_proj": 1, "v_proj": 3, "down_proj": 6}
    (path, _, operators), (_, tensors, first), (_, other_tensors, second) = map(adapter, (1, 2, 3))
    assert first != operators != second != first
    with serve(wordy, "--lora", f"pirate={path}") as server:
        server.wait_until_ready()
        assert [ids(10 + i, way, **tensors) for i, way in enumerate(WAYS)] == [first] * len(WAYS)
        assert ids(18, **other_tensors) == second
        assert_refused(server, "grpc", "tensorrt_llm", given, [{"lora_task_id": 1} | tensors])
        assert_refused(server, "grpc", "tensorrt_llm", given | {"lora_task_id": 10}, [{"lora_config": None} | ADAPTER])
        assert (ids(1, "generate"), ids(10, "http"), ids(18)) == (operators, first, second)
        text = call(server, "generate", "ensemble", {"text_input": PROMPT, "max_tokens": 8, "lora_task_id": 18})
        assert text["text_output"] == [tokenizer().decode(second)]

        assert [ids(task_id, **tensors) for task_id in range(100, 116)] == [first] * 16
        assert_refused(server, "grpc", "tensorrt_llm", given, [{"lora_task_id": 18}])
        assert (ids(115, **other_tensors), ids(115), ids(100), ids(1)) == (second, second, first, operators)


@pytest.mark.parametrize(**either_protocol)
def test_parameters_that_would_change_the_reply_are_refused(gpt2_server, module):
    inputs, shared = (prepared(module, one_row(**TEXT)) for _ in range(2))
    shared[0].set_shared_memory("region", 8)
    with connect(gpt2_server, module) as client:
        for name, options in [
            ("request_type", {"inputs": inputs, "parameters": {"request_type": "context_only"}}),
            (
                "classification",
                {"inputs": inputs, "outputs": [module.InferRequestedOutput("text_output", class_count=2)]},
            ),
            ("shared_memory_region", {"inputs": shared}),
        ]:
            with pytest.raises(InferenceServerException, match=name):
                client.infer("ensemble", **options)


def test_streamed_beams_have_no_generation_logits(gpt2_server):
    change = {"return_generation_logits": True, "beam_width": 2, "stream": True}
    assert_refused(gpt2_server, "generate_stream", "ensemble", TEXT, [change])
