"""A request's life as TensorRT-LLM's programs know it: lengths, counts, reasons, outputs, errors and cancels."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import numpy as np
import pytest
import torch

import tokenloom as tl
from tokenloom import FinishReason

from helpers import (
    DEADLINE_S,
    ENDLESS,
    VOCAB,
    Gate,
    assert_blocks_come_back,
    assert_matches_reference,
    bits,
    bits_alone,
    error_of,
    prompt_of,
    reference_logits,
    request,
    responses_of,
    results_of,
    run,
    wait_until,
)

PROMPT = prompt_of(9, seed=1)


@pytest.fixture(scope="module")
def narrow(tiny):
    """One request at a time, in a small cache, with every limit within reach."""
    config = tl.ExecutorConfig(
        max_batch_size=1,
        max_num_tokens=16,
        max_seq_len=32,
        max_queue_size=4,
        request_stats_max_iterations=100,
        iter_stats_max_iterations=5,
        normalize_log_probs=True,
        # None of these has any effect, and programs pass them unasked.
        decoding_config=tl.DecodingConfig(tl.DecodingMode.Auto()),
        debug_config=tl.DebugConfig(),
        gpu_weights_percent=0.5,
        extended_runtime_perf_knob_config=tl.ExtendedRuntimePerfKnobConfig(cuda_graph_mode=True),
    )
    with tl.Executor(tiny, tl.ModelType.DECODER_ONLY, config) as executor:
        yield executor


def test_an_idle_executor_has_nothing_ready(executor, tiny):
    assert executor.can_enqueue_requests()
    assert executor.get_num_responses_ready() == 0
    assert executor.await_responses(timedelta(milliseconds=10)) == executor.await_responses(timeout=0.01) == []
    assert executor.enqueue_requests([]) == executor.await_responses([]) == executor.get_latest_debug_tensors() == []
    assert executor.model_info == tl.ModelInfo(VOCAB, 32768, [2], "cpu", "float32", tiny, 16)


def test_greedy_tokens_match_transformers_from_a_numpy_prompt(executor, tiny):
    result = run(executor, request(np.array(PROMPT, dtype=np.int32), 30))
    assert_matches_reference(tiny, PROMPT, result.output_token_ids[0], result.log_probs[0])
    assert result.cum_log_probs == [pytest.approx(sum(result.log_probs[0]))]


@pytest.mark.parametrize("streaming", [False, True])
def test_lengths_of_twenty_concurrent_requests(executor, streaming):
    requests = [tl.Request(prompt_of(1 + i), 20 - i, streaming=streaming) for i in range(20)]
    ids, lengths, num_final = executor.enqueue_requests(requests), {}, 0
    assert ids == list(range(ids[0], ids[0] + 20))
    while num_final < 20:
        responses = executor.await_responses(DEADLINE_S)
        assert responses
        for response in responses:
            lengths[response.request_id] = lengths.get(response.request_id, 0) + len(
                response.result.output_token_ids[0]
            )
            num_final += response.result.is_final
    assert [lengths[i] for i in ids] == [20 - i if streaming else 21 for i in range(20)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("num_sequences", [1, 3])
def test_ready_counts(executor, streaming, num_sequences):
    request_id = executor.enqueue_request(tl.Request(PROMPT, 5, streaming, num_return_sequences=num_sequences))
    expected = (5 if streaming else 1) * num_sequences
    wait_until(lambda: executor.get_num_responses_ready(request_id) == expected)
    assert executor.get_num_responses_ready() == expected
    results = [response.result for response in executor.await_responses(request_id)]
    assert [result.is_final for result in results] == [False] * (expected - 1) + [True]
    assert sorted(r.sequence_index for r in results if r.is_sequence_final) == list(range(num_sequences))


def test_polling_a_list_of_ids_gives_no_error_but_already_processed(executor):
    ids = executor.enqueue_requests([tl.Request(PROMPT, length, streaming=True) for length in (1, 400)])
    unfinished, errors = set(ids), set()
    while unfinished:
        for request_id, responses in zip(ids, executor.await_responses(ids, DEADLINE_S), strict=True):
            assert responses and all(response.request_id == request_id for response in responses)
            errors |= {response.error_msg for response in responses if response.has_error()}
            unfinished -= {request_id for response in responses if response.is_last}
    assert errors <= {f"ReqId {ids[0]} has already been processed and was terminated."}


def test_a_timeout_loses_nothing_and_a_spent_or_unknown_id_does_not_wait(executor):
    with Gate() as gate:
        request_id = executor.enqueue_request(request(PROMPT, logits_post_processor=gate))
        assert executor.await_responses(request_id, 0.01) == []
        assert executor.await_responses(ids=[request_id], timeout=timedelta(milliseconds=10)) == [[]]
    assert results_of(executor, request_id)[0].is_final
    assert "already been processed" in executor.await_responses(request_id)[0].error_msg
    assert "never issued" in executor.await_responses(10**9)[0].error_msg


def test_a_short_request_sent_during_a_long_one_ends_first(executor):
    long = executor.enqueue_request(request(PROMPT, ENDLESS, streaming=True, return_log_probs=False))
    made = executor.await_responses(long, DEADLINE_S)
    assert run(executor, request(prompt_of(4), 3)).finish_reasons == [FinishReason.LENGTH]
    executor.cancel_request(long)
    assert (made + responses_of(executor, long))[-1].result.finish_reasons == [FinishReason.CANCELLED]
    assert_blocks_come_back(executor)


def test_streams_are_deltas_with_cumulative_log_probs(executor):
    whole = run(executor, request(PROMPT, 4))
    tokens, log_probs = whole.output_token_ids[0], whole.log_probs[0]
    deltas = list(executor.stream(request(PROMPT, 4, exclude_input_from_output=False)))
    assert [r.output_token_ids for r in deltas] == [[[token]] for token in tokens]
    assert [r.log_probs for r in deltas] == [[log_probs[:n]] for n in (1, 2, 3, 4)]
    assert [r.decoding_iter for r in deltas] == [1, 2, 3, 4]
    assert [r.finish_reasons for r in deltas] == [[FinishReason.NOT_FINISHED]] * 3 + [[FinishReason.LENGTH]]
    everything = executor.stream(request(PROMPT, 4, return_all_generated_tokens=True))
    assert [r.output_token_ids for r in everything] == [[tokens[:n]] for n in (1, 2, 3, 4)]


def test_leaving_a_stream_cancels_it(executor):
    for _ in executor.stream(tl.Request(PROMPT, ENDLESS)):
        break
    assert_blocks_come_back(executor)


def test_end_ids_and_stop_words(executor):
    free = run(executor, request(PROMPT, 4))
    a, b, c, _ = free.output_token_ids[0]
    assert len({a, b, c}) == 3

    def outcome(max_tokens=4, **options):
        result = run(executor, request(PROMPT, max_tokens, **options))
        return result.output_token_ids[0], result.finish_reasons[0]

    assert outcome(end_id=c) == outcome(end_id=[0, c]) == ([a, b], FinishReason.END_ID)
    assert outcome(end_id=-1)[1] == outcome(stop_words=[[a, c]])[1] == FinishReason.LENGTH
    assert outcome(stop_words=[[a, c], [b, c]]) == ([a, b, c], FinishReason.STOP_WORDS)
    assert outcome(stop_words=[[PROMPT[-1], a]]) == ([a], FinishReason.STOP_WORDS)
    assert outcome(3, end_id=c, stop_words=[[c]])[1] == FinishReason.END_ID
    assert outcome(3, stop_words=[[c]])[1] == FinishReason.STOP_WORDS

    last = list(executor.stream(request(PROMPT, 4, end_id=c)))[-1]
    assert (last.output_token_ids, last.end_tokens) == ([[]], [tl.EndToken(c, free.log_probs[0][2])])
    assert last.cum_log_probs == [pytest.approx(sum(free.log_probs[0][:3]))]


def test_outputs_are_none_unless_asked_for(executor):
    result = run(executor, tl.Request(PROMPT, 3))
    assert result.output_token_ids[0][:-3] == PROMPT
    names = (
        "log_probs cum_log_probs top_log_probs prompt_log_probs context_logits generation_logits request_perf_metrics"
    )
    assert [getattr(result, name) for name in names.split()] == [None] * 7


def test_logits_and_scores_match_transformers(executor, tiny):
    prompt = prompt_of(600)  # two chunks, and many rounds of scoring
    wanted = dict.fromkeys(["return_context_logits", "return_generation_logits", "return_prompt_log_probs"], True)
    result = run(executor, request(prompt, 5, top_log_probs=3, **wanted))
    logits = reference_logits(tiny, prompt + result.output_token_ids[0])
    torch.testing.assert_close(result.context_logits, logits[:600], atol=1e-3, rtol=0)
    torch.testing.assert_close(result.generation_logits, logits[None, 599:-1], atol=1e-3, rtol=0)

    log_probs = logits.log_softmax(-1)
    assert result.prompt_log_probs == pytest.approx([None, *log_probs[range(599), prompt[1:]].tolist()], abs=1e-3)
    values, ids = log_probs[:-1].topk(3)
    expected = [
        pytest.approx(dict(zip(*top, strict=True)), abs=1e-3) for top in zip(ids.tolist(), values.tolist(), strict=True)
    ]
    assert result.prompt_top_log_probs + result.top_log_probs[0] == [None, *expected]

    streamed = [r.generation_logits for r in executor.stream(request(prompt, 5, return_generation_logits=True))]
    assert torch.equal(torch.cat(streamed), result.generation_logits.transpose(0, 1))


def test_logits_are_padded_only_when_read_and_belong_to_their_result(executor):
    wanted = {"return_generation_logits": True, "return_context_logits": True, "end_id": list(range(VOCAB))}
    first, second = results_of(
        executor, executor.enqueue_request(request(PROMPT, 10**6, num_return_sequences=2, **wanted))
    )
    assert len(pickle.dumps(first)) < 10_000
    assert first.generation_logits.shape == (1, 32768 - len(PROMPT), VOCAB)
    assert first.generation_logits[0].any(1).nonzero().tolist() == [[0]]
    first.context_logits.zero_()
    assert second.context_logits.all()


def test_arguments_of_the_wrong_kind_are_named(executor):
    for call, name in [
        (lambda: executor.await_responses(float("nan")), "timeout"),
        (lambda: executor.enqueue_request([1, 2]), "request"),
        (lambda: executor.stream("text"), "request"),
        (lambda: tl.Executor("model", executor_config={"max_batch_size": 1}), "executor_config"),
    ]:
        with pytest.raises(tl.InvalidArgumentError, match=f"{name}="):
            call()


def test_one_request_can_be_enqueued_again_and_is_copied(executor):
    sent = request(PROMPT.copy(), 20, top_k=5, seed=1, client_id=77)
    ids = [executor.enqueue_request(sent), executor.enqueue_request(sent)]
    sent.input_token_ids.clear()
    sent.output_config.return_log_probs = False
    first, second = (responses_of(executor, request_id)[0] for request_id in ids)
    assert (first.client_id, first.result.log_probs) == (77, second.result.log_probs) != (77, None)


@pytest.mark.parametrize("bad", [VOCAB, -5, 2**70])
def test_bad_ids_are_refused_and_harm_no_other(executor, solo, bad):
    bystander = request(PROMPT, 200, streaming=True)
    request_id = executor.enqueue_request(bystander)
    assert f"input_token_ids holds {bad}" in error_of(executor, request([1, bad]))
    for field, value in ("end_id", bad), ("end_id", [1, bad]), ("stop_words", [[1, bad]]), ("bad_words", [[bad]]):
        assert f"{field} holds {bad}" in error_of(executor, request(PROMPT, **{field: value}))
    assert [bits(results_of(executor, request_id))] == bits_alone(solo, [bystander])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"guided_decoding_params": tl.GuidedDecodingParams(4, "{}")}, "STRUCTURAL_TAG"),
        ({"prompt_tuning_config": tl.PromptTuningConfig(torch.ones(2, 2))}, "prompt_tuning_config"),
        ({"multimodal_embedding": torch.ones(2, 2)}, "multimodal_embedding"),
        ({"type": tl.RequestType.REQUEST_TYPE_CONTEXT_ONLY}, "request_type"),
        ({"beam_width_array": [1, 2]}, "beam_width_array"),
        ({"language_adapter_uid": 0}, "language_adapter_uid"),
        ({"position_ids": [5] * 9}, "position_ids"),
        ({"logits_post_processor_name": "unknown"}, "unknown"),
    ],
)
def test_a_batch_with_an_option_that_cannot_be_honoured_is_refused_whole(executor, options, error):
    with pytest.raises(tl.InvalidArgumentError, match=error):
        executor.enqueue_requests([request(PROMPT), request(PROMPT, **options)])
    assert executor.await_responses(0.05) == []


def test_the_length_limit(narrow):
    result = run(narrow, request(prompt_of(31), 5))
    assert (len(result.output_token_ids[0]), result.finish_reasons) == (1, [FinishReason.LENGTH])
    for length in 32, 33:
        assert f"Prompt length ({length}) exceeds maximum input length (31)" in error_of(
            narrow, request(prompt_of(length))
        )


def test_normalized_log_probs_are_over_the_top_k(narrow):
    assert run(narrow, request(PROMPT, 3)).log_probs == [[0.0] * 3]
    result = run(narrow, request(PROMPT, 1, top_k=2, top_log_probs=2))
    top, (token,) = result.top_log_probs[0][0], result.output_token_ids[0]
    assert result.log_probs[0][0] == pytest.approx(top[token] - np.logaddexp(*top.values()), abs=1e-5)
    assert result.cum_log_probs == [top[token]]


def test_cancel_keeps_the_tokens_made_and_answers_once(executor):
    expected = run(executor, request(PROMPT, 5))
    with Gate(num_free=5) as gate, ThreadPoolExecutor(8) as threads:
        request_id = executor.enqueue_request(request(PROMPT, ENDLESS, logits_post_processor=gate))
        gate.wait()
        list(threads.map(executor.cancel_request, [request_id] * 16))
        assert executor.get_num_responses_ready() == 1
    (result,) = results_of(executor, request_id)
    assert (bits([result]), result.finish_reasons) == (bits([expected]), [FinishReason.CANCELLED])
    executor.cancel_request(request_id)
    assert_blocks_come_back(executor)


def test_cancel_in_prefill_ends_every_sequence(executor):
    request_id = executor.enqueue_request(request(prompt_of(20_000), num_return_sequences=2))
    wait_until(executor.get_latest_iteration_stats)
    executor.cancel_request(request_id)
    results = results_of(executor, request_id)
    assert [(r.output_token_ids, r.is_final) for r in results] == [([[]], False), ([[]], True)]
    assert_blocks_come_back(executor)


def test_one_sequence_can_be_cancelled_alone(executor):
    with Gate() as gate:
        request_id = executor.enqueue_request(request(PROMPT, num_return_sequences=2, logits_post_processor=gate))
        executor.cancel_request(request_id, sequence_index=np.int64(0))
    reasons = [result.finish_reasons[0] for result in results_of(executor, request_id)]
    assert reasons == [FinishReason.CANCELLED, FinishReason.LENGTH]


def test_queued_requests_are_bounded_and_can_be_cancelled_or_time_out(narrow):
    with Gate() as gate:
        running = narrow.enqueue_request(request(PROMPT, logits_post_processor=gate))
        gate.wait()
        cancelled, low, high = narrow.enqueue_requests([request(PROMPT, priority=p) for p in (0.5, 0.1, 0.9)])
        with pytest.raises(tl.QueueFullError, match="max_queue_size"):
            narrow.enqueue_requests([request(PROMPT)] * 2)
        narrow.cancel_request(cancelled)
        assert results_of(narrow, cancelled)[0].finish_reasons == [FinishReason.CANCELLED]
        late = run(narrow, request(PROMPT, allotted_time_ms=timedelta(milliseconds=20)))
        assert (late.output_token_ids, late.finish_reasons) == ([[]], [FinishReason.TIMED_OUT])
    wait_until(lambda: narrow.get_num_responses_ready() == 3)
    assert [response.request_id for response in narrow.await_responses()] == [running, high, low]
    assert_blocks_come_back(narrow)


def test_a_timeout_keeps_the_tokens_made(executor):
    with Gate(num_free=2) as gate:
        result = run(executor, request(PROMPT, logits_post_processor=gate, allotted_time_ms=2000))
    assert (len(result.output_token_ids[0]), result.finish_reasons) == (2, [FinishReason.TIMED_OUT])


def test_many_threads_each_get_their_own_responses(executor, solo):
    requests = [request(prompt_of(5, seed), 10, top_k=9, seed=seed, streaming=True) for seed in range(48)]
    with ThreadPoolExecutor(12) as threads:
        results = threads.map(lambda each: bits(results_of(executor, executor.enqueue_request(each))), requests)
        assert list(results) == bits_alone(solo, requests)


def test_perf_metrics(executor):
    before = timedelta(seconds=time.monotonic())
    *earlier, last = [r.request_perf_metrics for r in executor.stream(request(PROMPT, 5, return_perf_metrics=True))]
    assert all(each.last_iter is None and not each.timing_metrics.last_token_time for each in earlier)
    assert [each.iter - last.first_iter for each in [*earlier, last]] == [0, 1, 2, 3, 4]
    assert last.last_iter - last.first_iter == 4
    times = last.timing_metrics
    assert before < times.arrival_time < times.first_scheduled_time < times.first_token_time < times.last_token_time


def test_iteration_and_request_stats(narrow):
    narrow.get_latest_request_stats()
    first, second = narrow.enqueue_requests([request(prompt_of(20, seed=5), 3), request(prompt_of(3, seed=5), 2)])
    narrow.await_responses([first, second], DEADLINE_S)
    stages = [
        [
            (s.id, s.stage.name, s.context_prefill_position, s.num_generated_tokens, s.scheduled)
            for s in each.request_stats
        ]
        for each in narrow.get_latest_request_stats()
    ]
    assert stages[0] == [(first, "CONTEXT_IN_PROGRESS", 16, 0, True), (second, "QUEUED", 0, 0, False)]
    assert [stage[0] for stage in stages[1:]] == [
        (first, "GENERATION_IN_PROGRESS", 20, 1, True),
        (first, "GENERATION_IN_PROGRESS", 20, 2, True),
        (first, "GENERATION_COMPLETE", 20, 3, True),
        (second, "GENERATION_IN_PROGRESS", 3, 1, True),
        (second, "GENERATION_COMPLETE", 3, 2, True),
    ]

    stats = narrow.get_latest_iteration_stats()  # the oldest of the six has been dropped
    assert [each.iter - stats[0].iter for each in stats] == [0, 1, 2, 3, 4]
    assert [each.inflight_batching_stats.num_ctx_tokens for each in stats] == [4, 0, 0, 3, 0]
    assert [each.inflight_batching_stats.num_gen_requests for each in stats] == [0, 1, 1, 0, 1]
    assert [each.num_queued_requests for each in stats] == [1, 1, 1, 0, 0]
    assert [each.num_completed_requests for each in stats] == [0, 0, 1, 0, 1]
    assert [each.kv_cache_stats.used_num_blocks for each in stats] == [2, 2, 0, 1, 0]
    assert (stats[3].num_new_active_requests, stats[3].max_num_active_requests) == (1, 1)
    assert min(stats[3].new_active_requests_queue_latency_ms, stats[3].iter_latency_ms, stats[3].cpu_mem_usage) > 0
    assert datetime.strptime(stats[0].timestamp, "%m-%d-%Y %H:%M:%S.%f") <= datetime.now()
    assert narrow.get_latest_iteration_stats() == []
