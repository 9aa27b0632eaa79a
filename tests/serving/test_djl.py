"""DJL's handler, called by a stand-in for DJL."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tokenloom.bindings import djl

from djl_stand_in import djl_process
from helpers import DISTILGPT2
from servers import PROMPT, START_S, greedy

OPTIONS = {"model_id": DISTILGPT2, "dtype": "fp32", "rolling_batch": "disable"}
STREAMING, ASYNC = {"enable_streaming": "true"}, {"async_mode": "true"}
either_mode = pytest.mark.parametrize("mode", [{}, ASYNC], ids=["sync", "async"])

TWO_PROMPTS = {"inputs": [PROMPT, "Hello"], "parameters": {"max_seq_len": [4, 3], "top_k": 1, "top_p": 0.0}}
BAD = [
    (b"{", '"inputs"'),
    (b"[" * 100_000, '"inputs"'),
    ([], '"inputs"'),
    ({"inputs": [1]}, '"inputs"'),
    ({"inputs": ["a", ""]}, "has no tokens"),
    ({"inputs": "\ud800"}, "prompt"),
    ({"inputs": " a" * 1024}, "1024"),  # only the executor finds this one
    ({"inputs": "a", "adapters": "pirate"}, "adapters='pirate'"),
    ({"inputs": "a", "stream": "yes"}, "stream='yes'"),
    ({"inputs": "a", "parameters": {"max_seq_len": [1, 2]}}, "2 lengths for 1"),
    ({"inputs": "a", "parameters": {"repetition_penalty": 0}}, "repetition_penalty=0"),
    ({"inputs": "a", "parameters": {"typical_p": 0.5}}, "'typical_p' is not supported, and is 0.5"),
    ({"inputs": "a", "parameters": {"beam_search_diversity_rate": 0.5}}, "beam_search_diversity_rate"),
    ({"inputs": "a", "parameters": {"details": True}}, "details"),
    ({"inputs": "a", "parameters": {"n": 2, "top_k": 5}}, "'n'"),
    ({"inputs": "a", "parameters": {"logprobs": 2}}, "logprobs"),
    ({"inputs": "a", "parameters": {"surprise": 0}}, "surprise"),
]
# The defaults that DJL lists, for FasterTransformer's T5 and GPT and for the handlers of its LMI images.
FASTERTRANSFORMER = {"beam_width": 1, "top_k": 1, "top_p": 0.0, "temperature": 1.0, "len_penalty": 0.0}
FASTERTRANSFORMER |= {"repetition_penalty": 1.0, "min_length": 0, "random_seed": 0}
LMI = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "details": False, "stop_sequences": None}
LISTED_DEFAULTS = [
    {"do_sample": "false", "return_full_text": "true", "logprobs": 0},
    FASTERTRANSFORMER
    | {"beam_search_diversity_rate": 0.0}
    | dict.fromkeys(["presence_penalty", "inputs_embeds", "bad_words_list", "stop_words_list"])
    | dict.fromkeys(["is_return_output_log_probs", "is_return_cum_log_probs", "is_return_cross_attentions"], False),
    FASTERTRANSFORMER | {"return_output_length": 0, "return_cum_log_probs": 0},
    LMI | {"decoder_input_details": False, "seed": None, "min_length": 1, "bad_sequences": None, "stop": False},
    {"top_k": -1, "min_p": 0.0, "n": 1, "best_of": 1, "num_beams": 1, "early_stopping": False, "logprobs": None}
    | {"ignore_eos_token": False, "skip_special_tokens": True, "spaces_between_special_tokens": True},
]


@pytest.fixture(scope="module")
def llm():
    """Yields the model that the handler has loaded. Tests lend it to handlers with other options."""
    with djl_process(OPTIONS) as server:
        assert server.start.code == 204
        yield djl._llm


def two_texts():
    return [{"generated_text": PROMPT + greedy(count=4)}, {"generated_text": "Hello" + greedy("Hello", 3)}]


def streamed_texts(reply):
    return list(map("".join, zip(*(line["outputs"] for line in reply.lines()), strict=True)))


@either_mode
def test_clients_that_call_together_each_get_their_own_lengths_and_beams(llm, mode):
    beams = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6, "num_beams": 3, "return_full_text": False}}
    with djl_process(OPTIONS | mode, llm) as server:
        assert server.start.code == 204
        replies = server.post_together(TWO_PROMPTS, beams)
    assert [reply.json() for reply in replies] == [two_texts(), [{"generated_text": greedy(count=6, num_beams=3)}]]


@either_mode
def test_enable_streaming_is_kept_from_the_first_call(llm, mode):
    with djl_process(OPTIONS | STREAMING | mode, llm) as server:
        reply = server.post(TWO_PROMPTS, {"enable_streaming": "false"})
        beams = server.post({"inputs": "a", "parameters": {"num_beams": 2}})
    assert (reply.status, reply.content_type, len(reply.chunks)) == (200, "application/jsonlines", 4)
    assert streamed_texts(reply) == [greedy(count=4), greedy("Hello", 3)]
    assert beams.status == 424 and "beam_width=2" in beams.json()["error"]


def test_a_body_may_ask_for_a_stream_and_for_its_prompt_in_it(llm):
    body = {"inputs": "Hello", "stream": True, "parameters": {"max_new_tokens": 3, "return_full_text": True}}
    with djl_process(OPTIONS, llm) as server:
        assert streamed_texts(server.post(body)) == ["Hello" + greedy("Hello", 3)]


def test_a_clients_headers_change_no_option(llm):
    headers = STREAMING | ASYNC | {"rolling_batch": "vllm", "model_id": "nobody", "batch_size": "2"}
    with djl_process(OPTIONS, llm) as server:
        reply = server.post(TWO_PROMPTS, headers)
    assert (reply.content_type, reply.json()) == ("application/json", two_texts())


@pytest.mark.parametrize("option", [("rolling_batch", "vllm"), ("tensor_parallel_degree", "many")])
def test_a_bad_option_stops_the_start_and_no_header_can_mend_it(llm, option):
    with djl_process(OPTIONS | dict([option]), llm) as server:
        assert server.start.code == 424 and "option.{}={}".format(*option) in server.start.content[0][1].decode()
        assert server.post(None, OPTIONS).status == server.post(TWO_PROMPTS, OPTIONS).status == 424


@either_mode
@pytest.mark.parametrize("streaming", [{}, STREAMING], ids=["whole", "streamed"])
def test_a_bad_client_alone_gets_a_424_that_names_its_fault(llm, mode, streaming):
    with djl_process(OPTIONS | mode | streaming, llm) as server:
        for body, message in BAD:
            reply = server.post(body)
            assert reply.status == 424 and message in reply.json()["error"]


@pytest.mark.parametrize("streaming", [{}, STREAMING], ids=["whole", "streamed"])
def test_bad_clients_of_a_batch_get_their_own_errors_under_a_200_and_the_good_one_its_text(llm, streaming):
    with djl_process(OPTIONS | streaming, llm) as server:
        first, good, *rest = server.post_together(BAD[0][0], TWO_PROMPTS, *(body for body, _ in BAD[1:]))
    if streaming:
        assert (good.content_type, streamed_texts(good)) == (
            "application/jsonlines",
            [greedy(count=4), greedy("Hello", 3)],
        )
    else:
        assert good.json() == two_texts()
    for reply, (_, message) in zip([first, *rest], BAD, strict=True):
        assert (reply.status, reply.json()["code"]) == (200, 424) and message in reply.json()["error"]


def test_the_defaults_that_djl_lists_are_accepted_and_greedy(llm):
    bodies = [{"inputs": PROMPT, "parameters": each | {"max_new_tokens": 4}} for each in LISTED_DEFAULTS]
    with djl_process(OPTIONS, llm) as server:
        assert [reply.json() for reply in server.post_together(*bodies)] == [two_texts()[:1]] * len(bodies)


def test_passive_workers_matter_only_among_several_launched_ranks(llm, monkeypatch):
    options = OPTIONS | {"use_passive_workers": "false"}
    monkeypatch.setattr(djl, "LLM", lambda *_, **__: llm)
    assert djl._load(options) is llm
    monkeypatch.setattr(djl.peers, "world_size", lambda: 2)
    with pytest.raises(ValueError, match="use_passive_workers=false"):
        djl._load(options)


def test_degrees_may_be_ints(monkeypatch):
    monkeypatch.setattr(djl, "LLM", lambda _, parallel_config, **__: parallel_config)
    config = djl._load(OPTIONS | {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 3})
    assert (config.tensor_parallel_size, config.pipeline_parallel_size) == (2, 3)


@pytest.mark.slow
def test_a_degree_in_the_options_spawns_the_ranks():
    with djl_process(OPTIONS | {"pipeline_parallel_degree": "2"}) as server:
        assert (len(djl._llm.executor.worker_pids), server.post(TWO_PROMPTS).json()) == (2, two_texts())


RANK = """
import json, os, sys
from djl_stand_in import djl_process
with djl_process(json.loads(sys.argv[1]), tensor_parallel_degree=2, pipeline_parallel_degree=1) as server:
    assert server.start.code == 204, server.start.content
    if os.environ["PMI_RANK"] == "0":
        print(json.dumps(server.post(json.loads(sys.argv[2])).json()))
"""


@pytest.mark.slow
def test_in_mpi_mode_every_rank_starts_and_rank_0_answers():
    arguments = map(json.dumps, [OPTIONS | ASYNC | {"mpi_mode": "true"}, TWO_PROMPTS])
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c", RANK, *arguments]
    out = subprocess.check_output(command, cwd=Path(__file__).parent, stdin=subprocess.DEVNULL, timeout=START_S)
    assert json.loads(out.splitlines()[-1]) == two_texts()
