"""The `tensorrt_llm` model, called as upstream's `inflight_batcher_llm_client.py` calls it."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from helpers import DEADLINE_S, DISTILGPT2, reference_logits, reference_model, wait_until
from kserve_calls import (
    WAYS,
    call,
    client_inputs,
    column,
    connect,
    gpt_inputs,
    infer,
    is_final,
    one_row,
    output_names,
    prepared,
    stream,
)
from servers import PROMPT, greedy_ids, serve, tokenizer

MODEL = "tensorrt_llm"
STOP = one_row(input_ids=[-7], input_lengths=0, request_output_len=0, stop=True)  # the client's ids are uninitialised
LONG = 1000


@pytest.fixture(scope="module")
def prompt():
    return tokenizer().encode(PROMPT)


@pytest.fixture(scope="module")
def expected():
    return greedy_ids(PROMPT, 12)[:8]


def unary(server, **changes):
    return infer(server, MODEL, one_row(**client_inputs(**changes)), tritonclient.grpc)


def streamed(server, **changes):
    return stream(server, (MODEL, one_row(**client_inputs(streaming=True, **changes))))


@pytest.mark.parametrize("way", WAYS)
def test_the_clients_default_call_gets_the_prompt_and_greedy_ids(gpt2_server, way, prompt, expected):
    outputs = call(gpt2_server, way, MODEL, client_inputs(count=3))
    assert (outputs["output_ids"], outputs["sequence_length"]) == (prompt + expected[:3], [len(prompt) + 3])


def test_a_stream_has_one_new_id_in_each_response_and_none_for_the_end_id(gpt2_server, expected):
    results = streamed(gpt2_server, end_id=expected[2])
    assert [each.as_numpy("output_ids").tolist() for each in results] == [[[[x]]] for x in expected[:2]] + [[[[]]]]
    assert [each.as_numpy("sequence_length")[0][0] for each in results] == [1, 1, 0]
    assert list(map(is_final, results)) == [False, False, True]


def test_only_the_requested_outputs_come_back(gpt2_server):
    wanted = ["output_ids", "cum_log_probs"]
    with connect(gpt2_server, tritonclient.grpc) as client:
        inputs = prepared(tritonclient.grpc, one_row(**client_inputs(count=1)))
        outputs = list(map(tritonclient.grpc.InferRequestedOutput, wanted))
        result = client.infer(
            MODEL, inputs, outputs=outputs, parameters={"Streaming": False}, client_timeout=DEADLINE_S
        )
    assert output_names(result) == wanted


def test_padded_rows_have_their_own_lengths_and_end_in_minus_one(gpt2_server, prompt, expected):
    given = gpt_inputs([PROMPT, "Hello"], 0) | {"request_output_len": column([3, 2], np.int32)}
    result, hello = infer(gpt2_server, MODEL, given), tokenizer().encode("Hello") + greedy_ids("Hello", 12)[:2]
    assert result.as_numpy("output_ids").tolist() == [[prompt + expected[:3]], [hello + [-1] * 5]]
    assert result.as_numpy("sequence_length").tolist() == [[8], [3]]
    assert result.as_numpy("batch_index").tolist() == [[0], [1]]


def test_log_probs_and_logits_match_transformers(gpt2_server, prompt, expected):
    flags = dict.fromkeys(["return_log_probs", "return_context_logits", "return_generation_logits"], True)
    logits = reference_logits(DISTILGPT2, prompt + expected[:2]).numpy()
    log_probs = torch.tensor(logits).log_softmax(1)[range(4, 7), expected[:3]].numpy()
    whole, steps = unary(gpt2_server, count=3, **flags), streamed(gpt2_server, count=3, **flags)
    np.testing.assert_allclose(whole.as_numpy("output_log_probs"), [[log_probs]], atol=1e-3)
    np.testing.assert_allclose(whole.as_numpy("generation_logits"), logits[None, None, 4:], atol=1e-3)
    for result in whole, steps[-1]:
        np.testing.assert_allclose(result.as_numpy("cum_log_probs"), [[log_probs.sum()]], atol=1e-3)
        np.testing.assert_allclose(result.as_numpy("context_logits"), logits[None, :5], atol=1e-3)
    by_step = np.concatenate([each.as_numpy("generation_logits") for each in steps], axis=2)
    assert np.array_equal(by_step, whole.as_numpy("generation_logits"))


def test_a_draft_is_checked_and_counted_and_changes_no_id(gpt2_server, prompt, expected):
    flags = dict.fromkeys(["return_perf_metrics", "return_num_input_tokens", "return_num_output_tokens"], True)
    given = client_inputs(draft_input_ids=[*expected[:3], 0], draft_acceptance_threshold=0.5, **flags)
    outputs = call(gpt2_server, "grpc", MODEL, given)
    assert outputs["output_ids"] == prompt + expected
    counts = "total_draft_tokens", "total_accepted_draft_tokens", "num_input_tokens", "num_output_tokens"
    assert [outputs[name] for name in counts] == [[4], [3], [5], [13]]
    times = [outputs[f"{name}_time_ns"][0] for name in ("arrival", "first_scheduled", "first_token", "last_token")]
    assert 0 < times[0] <= times[1] < times[2] < times[3]
    assert outputs["kv_cache_alloc_total_blocks"][0] + outputs["kv_cache_reused_blocks"][0] > 0


@pytest.mark.parametrize("way", ["grpc", "generate"])
def test_word_lists_and_the_embedding_bias_are_obeyed(gpt2_server, way, expected):
    def ids(**changes):
        return call(gpt2_server, way, MODEL, client_inputs(exclude_input_in_output=True, **changes))["output_ids"]

    assert ids(stop_words_list=[expected[1:3], [2, -1]], bad_words_list=[[0], [-1]]) == expected[:3]
    assert ids(count=1, bad_words_list=[expected[:1], [1]]) == greedy_ids(PROMPT, 1, suppress_tokens=(expected[0],))
    assert ids(count=2, embedding_bias=100 * np.eye(1, 50257, 42, np.float32)[0]) == [42, 42]


@pytest.mark.slow
def test_beams_and_their_logits_and_several_sequences(gpt2_server, prompt):
    best = greedy_ids(PROMPT, 6, num_beams=3)
    beams = unary(gpt2_server, count=6, beam_width=3, len_penalty=1.0, return_generation_logits=True)
    assert beams.as_numpy("output_ids")[0, 0].tolist() == prompt + best
    assert beams.as_numpy("sequence_length").tolist() == [[11] * 3]
    logits = reference_logits(DISTILGPT2, prompt + best)[4:-1].numpy()
    np.testing.assert_allclose(beams.as_numpy("generation_logits")[0, 0], logits, atol=1e-3)

    given = one_row(**client_inputs(num_return_sequences=3, runtime_top_k=50, seed=1))
    by_index = {
        x.as_numpy("sequence_index")[0][0]: x.as_numpy("output_ids")[0] for x in stream(gpt2_server, (MODEL, given))
    }
    together = infer(gpt2_server, MODEL, given).as_numpy("output_ids")
    assert np.array_equal([by_index[index] for index in range(3)], together) and len(np.unique(together, axis=0)) == 3


@contextmanager
def open_stream(server, **changes):
    """Yields a client whose long request has the id "1", and the queue of its responses."""
    replies = queue.Queue()
    with connect(server, tritonclient.grpc) as client:
        client.start_stream(lambda result, error: replies.put(error or result), DEADLINE_S)
        given = one_row(**client_inputs(**{"count": LONG, "end_id": -1} | changes))
        client.async_stream_infer(MODEL, prepared(tritonclient.grpc, given), request_id="1")
        yield client, replies


def send_stop(client):
    client.async_stream_infer(MODEL, prepared(tritonclient.grpc, STOP), request_id="1", parameters={"Streaming": True})


def ids_in(replies):
    return [int(x) for each in replies.queue if output_names(each) for x in each.as_numpy("output_ids")[0, 0]]


def test_stop_ends_its_own_streams_request_and_not_another_clients_with_the_same_id(gpt2_server, expected):
    with (
        open_stream(gpt2_server, streaming=True, count=12) as (_, others),
        open_stream(gpt2_server, streaming=True) as (client, mine),
    ):
        wait_until(mine.qsize)
        send_stop(client)
    assert 0 < len(ids_in(mine)) < LONG and ids_in(mine)[0] == expected[0]
    assert [bool(output_names(each)) for each in mine.queue if is_final(each)] == [False, True]  # the stop's first
    assert ids_in(others) == greedy_ids(PROMPT, 12)
    gpt2_server.wait_until_idle()


@pytest.mark.parametrize(
    "changes", [{}, {"beam_width": 2}, {"embedding_bias": np.zeros(50257, np.float32)}], ids=["plain", "beams", "large"]
)
def test_a_stop_that_follows_at_once_does_not_overtake_its_request(gpt2_server, changes, prompt):
    with open_stream(gpt2_server, **changes) as (client, replies):
        send_stop(client)
    assert replies.qsize() == 2 and ids_in(replies)[:5] == prompt and len(ids_in(replies)) < LONG


@pytest.mark.parametrize("module", [tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def test_a_stopped_unary_call_gets_its_ids_so_far(gpt2_server, module, prompt, expected):
    def send(given):
        with connect(gpt2_server, module) as client:  # gRPC's clients in one process share a connection
            return client.infer(MODEL, prepared(module, given), request_id="mine").as_numpy("output_ids")

    before = gpt2_server.metric("generated_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(send, one_row(**client_inputs(count=LONG, end_id=-1)))
        wait_until(lambda: gpt2_server.metric("generated_tokens_total") > before)
        assert send(STOP) is None
        ids = running.result(DEADLINE_S)[0, 0].tolist()
    assert ids[:6] == prompt + expected[:1] and len(ids) < LONG
    with pytest.raises(InferenceServerException, match=r"'stop'.*no id"):
        infer(gpt2_server, MODEL, STOP, module)


@pytest.mark.slow
def test_t5_takes_the_start_of_its_output_as_ids_and_as_text():
    model, text = "google-t5/t5-small", "translate English to German: The house is wonderful."
    ids, start = tokenizer(model).encode(text), [0, *tokenizer(model).encode("Dieses", add_special_tokens=False)]
    options = {"decoder_input_ids": torch.tensor([start]), "max_new_tokens": 16, "do_sample": False}
    *forced, end_id = reference_model(model).generate(torch.tensor([ids]), **options)[0].tolist()
    given = {"input_ids": ids, "request_output_len": 16, "end_id": end_id}
    with serve(model) as server:
        server.wait_until_ready()
        assert call(server, "grpc", MODEL, given)["output_ids"] == [0, *greedy_ids(text, 16, model)[:-1]]
        padded = {"decoder_input_ids": [*start, 0], "decoder_input_lengths": len(start)}
        assert call(server, "grpc", MODEL, given | padded)["output_ids"] == forced
        as_text = {"text_input": text, "max_tokens": 16, "decoder_text_input": "Dieses"}
        whole = tokenizer(model).decode(forced, skip_special_tokens=True)
        assert call(server, "generate", "ensemble", as_text)["text_output"] == [whole]
        too_long = server.get("/info").json()["max_total_tokens"] - 15
        with pytest.raises(InferenceServerException, match=f"'decoder_input_ids' has {too_long} tokens"):
            call(server, "grpc", MODEL, given | {"decoder_input_ids": [0] * too_long})
