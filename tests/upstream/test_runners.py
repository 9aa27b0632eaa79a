"""`ModelRunnerCpp` and `ModelRunner` return TensorRT-LLM's tensors."""

import pytest
import torch

import tokenloom as tl
from tokenloom.bindings.upstream import profiler
from tokenloom.bindings.upstream.runners import ModelRunner, ModelRunnerCpp, SamplingConfig
from tokenloom.bindings.upstream.word_lists import to_word_list_format

from helpers import assert_matches_reference, prompt_of, reference_logits, request, results_of, run
from tiny_models import VOCAB

PROMPTS = [prompt_of(9), prompt_of(4)]
BATCH = [torch.tensor(prompt, dtype=torch.int32) for prompt in PROMPTS]
DETAILS = dict.fromkeys(["return_dict", "output_sequence_lengths", "output_log_probs", "output_cum_log_probs"], True)


def force_seven(request_id, logits, ids, stream, client_id):
    logits[..., 7] += 100


@pytest.fixture(scope="module")
def runner(tiny, tiny_adapters):
    folders = [adapter.config.path for adapter in tiny_adapters[:2]]
    options = {"lora_dir": folders, "logits_processor_map": {"seven": force_seven}, "max_batch_size": 4}
    runner = ModelRunnerCpp.from_dir(tiny, max_input_len=10, max_output_len=20, **options)
    with runner.session:
        yield runner
        assert runner.session.await_responses(0.0) == []


@pytest.fixture(scope="module")
def python_session(runner):
    return ModelRunner(runner.session, tl.ExecutorConfig(), None, None, [], False)


def new_tokens(outputs):
    rows = zip(PROMPTS, outputs["output_ids"], outputs["sequence_lengths"], strict=True)
    return [[ids[len(prompt) : end].tolist() for ids, end in zip(*beams, strict=True)] for prompt, *beams in rows]


def test_output_ids_hold_the_prompt_and_are_padded_with_the_end_id(runner, executor):
    first, second = (run(executor, request(prompt, 6)).output_token_ids[0] for prompt in PROMPTS)
    end_id = next(token for token in first[1:] if token not in (first[0], *second))
    output_ids = runner.generate(BATCH, max_new_tokens=6, end_id=end_id, pad_id=0)
    rows = PROMPTS[0] + first[: first.index(end_id)], PROMPTS[1] + second
    assert output_ids.dtype == torch.int32
    assert output_ids.tolist() == [[row + [end_id] * (30 - len(row))] for row in rows]


def test_log_probs_and_logits_are_those_of_transformers(runner, tiny):
    logits = {"output_generation_logits": True, "output_context_logits": True}
    outputs = runner.generate(BATCH, max_new_tokens=5, **DETAILS, **logits)
    assert outputs["generation_logits"].shape == (2, 1, 5, VOCAB)
    assert torch.allclose(outputs["cum_log_probs"], outputs["log_probs"].sum(2))
    for row, (prompt, (tokens,)) in enumerate(zip(PROMPTS, new_tokens(outputs), strict=True)):
        assert_matches_reference(tiny, prompt, tokens, outputs["log_probs"][row, 0].tolist())
        ours = torch.cat([outputs["context_logits"][row], outputs["generation_logits"][row, 0, 1:]])
        assert torch.allclose(ours, reference_logits(tiny, prompt + tokens)[:-1], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}, {"num_return_sequences": 3, "top_k": 9}],
    ids=["greedy", "beams", "best beams", "samples"],
)
def test_a_stream_ends_with_what_the_executor_gives_whole(runner, executor, options):
    whole = runner.generate(BATCH, max_new_tokens=6, random_seed=3, **DETAILS, **options)
    *_, last = runner.generate(BATCH, max_new_tokens=6, random_seed=3, streaming=True, **DETAILS, **options)
    assert all(torch.equal(whole[name], last[name]) for name in whole)
    options = {"beam_width" if name == "num_beams" else name: value for name, value in options.items()}
    for prompt, sequences in zip(PROMPTS, new_tokens(whole), strict=True):
        results = results_of(executor, executor.enqueue_request(request(prompt, 6, seed=3, **options)))
        results.sort(key=lambda each: each.sequence_index)
        assert sequences == [tokens for result in results for tokens in result.output_token_ids]


def test_a_stream_yields_each_step_with_its_logits(runner):
    options = {"max_new_tokens": 4, "output_generation_logits": True, **DETAILS}
    whole, steps = runner.generate(BATCH, **options), list(runner.generate(BATCH, streaming=True, **options))
    assert [step["sequence_lengths"].tolist() for step in steps] == [[[9 + i], [4 + i]] for i in range(1, 5)]
    joined = torch.cat([step["generation_logits"] for step in steps], dim=1)
    assert torch.equal(joined.transpose(1, 2), whole["generation_logits"])


def test_a_stream_that_is_left_and_a_batch_that_fails_leave_nothing(runner):
    steps = runner.generate(BATCH, max_new_tokens=20, streaming=True)
    next(steps)
    steps.close()
    with pytest.raises(tl.RequestError, match=f"holds {VOCAB}"):
        runner.generate([BATCH[0], torch.tensor([VOCAB])], max_new_tokens=20)
    assert runner.session.await_responses(0.2) == []


def test_each_row_has_its_own_words_adapter_callback_and_temperature(runner, executor, tiny_adapters):
    def generate(**options):
        return [beams[0] for beams in new_tokens(runner.generate(BATCH, max_new_tokens=6, **DETAILS, **options))]

    def alone(row, **options):
        return run(executor, request(PROMPTS[row], 6, **options)).output_token_ids[0]

    plain = generate()
    stops, bans = [[plain[0][:2]], []], [[], [plain[1][:1], [5, 6]]]
    expected = [plain[0][:2], alone(1, bad_words=bans[1])]
    assert generate(stop_words_list=stops, bad_words_list=bans) == expected
    assert generate(stop_words_list=to_word_list_format(stops), bad_words_list=to_word_list_format(bans)) == expected
    assert generate(lora_uids=["-1", "1"]) == [plain[0], alone(1, lora_config=tiny_adapters[1].config)] != plain
    assert generate(logits_processor_names=["seven", None]) == [[7] * 6, plain[1]]
    heated = generate(temperature=torch.tensor([0.0, 3.0]), top_p=1.0, random_seed=torch.tensor([5]))
    assert heated == [plain[0], alone(1, temperature=3.0, top_p=1.0, seed=5)]
    assert generate(draft_tokens_list=[plain[0][:3], [1, 2]]) == plain


def test_the_python_session_takes_a_sampling_config_and_pads_to_the_longest(python_session, runner):
    config = SamplingConfig(end_id=2, pad_id=2, max_new_tokens=5, top_p=0.9).update(return_dict=True)
    outputs = python_session.generate(BATCH, sampling_config=config, output_sequence_lengths=True)
    assert torch.equal(outputs["output_ids"], runner.generate(BATCH, max_new_tokens=5, end_id=2)[:, :, :14])
    assert python_session.generate(BATCH, max_attention_window_size=4096).shape == (2, 1, 29)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0.5}, "temprature=0.5: there is no such keyword. The nearest is temperature"),
        ({"max_new_tokens": 22}, "max_new_tokens=22: that makes 31 tokens, and max_seq_len=30"),
        ({"batch_input_ids": [prompt_of(11)]}, "An input has 11 tokens, and max_input_len=10"),
        ({"batch_input_ids": []}, "batch_input_ids=[]"),
        ({"stop_words_list": [[[1]]]}, "it has 1 entries for 2 inputs"),
        ({"lora_uids": ["0", "2"]}, "'2' is not -1, nor a place among the 2 of lora_dir"),
        ({"max_attention_window_size": 4}, "max_attention_window_size=4: give it to from_dir"),
        ({"temperature": torch.ones(3)}, "temperature has 3 values"),
        ({"prompt_table": "table.npy"}, "prompt_table='table.npy': Tokenloom does not support this option. See"),
        ({"sampling_config": {"top_k": 2}}, "expected a SamplingConfig"),
        ({"stopping_criteria": print}, "stopping_criteria="),
    ],
)
def test_a_call_is_refused_by_name(runner, options, message):
    with pytest.raises(tl.InvalidArgumentError) as raised:
        runner.generate(**{"batch_input_ids": BATCH} | options)
    assert message in str(raised.value)


def test_from_dir_and_attributes_are_refused_by_name(runner, tiny):
    with pytest.raises(tl.InvalidArgumentError, match="The nearest is max_output_len"):
        ModelRunnerCpp.from_dir(tiny, max_output_length=3)
    for name, value in {"medusa_choices": [[0]], "sink_token_length": 4, "debug_mode": True}.items():
        with pytest.raises(tl.UnsupportedError, match=name):
            ModelRunnerCpp.from_dir(tiny, **{name: value})
    with pytest.raises(AttributeError, match=r"does not mirror ModelRunnerCpp\.lora_manager.*porting guide"):
        _ = runner.lora_manager


def test_a_timer_adds_up_its_laps():
    timer, laps = profiler.Timer(), []
    for _ in range(2):
        timer.start("lap")
        laps.append(timer.stop("lap"))
    assert (timer.elapsed_time_in_sec("lap"), timer.elapsed_time_in_sec("other")) == (sum(laps), None)
    timer.reset()
    assert timer.elapsed_time_in_sec("lap") is None
