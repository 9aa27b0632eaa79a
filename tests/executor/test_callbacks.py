"""Logits post-processors: named, batched and per request."""

import math
import sys

import pytest
import torch

import tokenloom as tl

from helpers import VOCAB, Gate, bits, bits_together, error_of, mixed_requests, prompt_of, request, results_of, run

PROMPT = prompt_of(6)
calls = []


def force(logits, token):
    logits[:] = -math.inf
    logits[..., token] = 0


def force_42(request_id, logits, ids, stream_ptr, client_id):
    calls.append((request_id, tuple(logits.shape), ids, stream_ptr, client_id))
    force(logits, 42)


def force_client_ids(request_ids, logits, ids, stream_ptr, client_ids):
    calls.append(request_ids)
    for each, client_id in zip(logits, client_ids, strict=True):
        force(each, client_id)


@pytest.fixture(scope="module")
def named(tiny):
    processors = {"42": force_42, "old": lambda request_id, logits, ids, stream_ptr, own=7: force(logits, own)}
    config = tl.ExecutorConfig(logits_post_processor_config=tl.LogitsPostProcessorConfig(processors, force_client_ids))
    with tl.Executor(tiny, config) as executor:
        yield executor


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def test_a_named_callback_forces_its_token_and_changes_the_callers_state(named):
    request_id = named.enqueue_request(request(PROMPT, 3, logits_post_processor_name="42", client_id=123))
    assert results_of(named, request_id)[0].output_token_ids == [[42] * 3]
    assert calls == [(request_id, (1, 1, VOCAB), [PROMPT + [42] * step], 0, 123) for step in range(3)]


def test_a_callback_from_before_client_ids(named):
    assert run(named, request(PROMPT, 2, logits_post_processor_name="old")).output_token_ids == [[7, 7]]


def test_the_batched_callback_gets_its_requests_together(named):
    name = tl.Request.BATCHED_POST_PROCESSOR_NAME
    ids = named.enqueue_requests([request(PROMPT, 2, logits_post_processor_name=name, client_id=i) for i in (5, 6, 7)])
    assert [results_of(named, i)[0].output_token_ids for i in ids] == [[[5, 5]], [[6, 6]], [[7, 7]]]
    assert calls == [ids, ids]


def test_an_async_callback_is_refused(executor):
    async def never_awaited(*_):
        pass

    with pytest.raises(tl.InvalidArgumentError, match="cannot be async"):
        executor.enqueue_request(request(PROMPT, logits_post_processor=never_awaited))


def test_a_missing_batched_callback_is_an_error_response(executor):
    assert "processor_batched" in error_of(executor, request(PROMPT, logits_post_processor_name="batched"))


def test_a_callback_that_changes_nothing_changes_no_bit(executor):
    watched = mixed_requests()
    for each in watched:
        each.logits_post_processor = lambda *_: None
    assert bits_together(executor, watched) == bits_together(executor, mixed_requests())


def test_beams_come_together_with_their_ids(executor):
    def watch(_, logits, ids, *rest):
        calls.append((logits.shape[1], ids))

    results = list(executor.stream(request(PROMPT, 4, beam_width=3, logits_post_processor=watch)))
    assert calls == [(1, [PROMPT])] + [(3, [PROMPT + beam for beam in r.output_token_ids]) for r in results[:-1]]


def test_only_its_own_rows_wait_for_a_callback(executor):
    with Gate() as gate:
        held = executor.enqueue_request(request(PROMPT, logits_post_processor=gate))
        gate.wait()
        other = run(executor, request(PROMPT))
    assert bits(results_of(executor, held)) == bits([other])


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: sys.exit(3), "SystemExit"),
        (lambda _, logits, *rest: logits.fill_(torch.nan), "NaN"),
        (lambda _, logits, *rest: logits.fill_(-torch.inf), "No token can be chosen"),
    ],
)
def test_a_failing_callback_fails_alone(executor, callback, message):
    bystander = request(PROMPT, 50, logits_post_processor=lambda *_: None)
    bystander_id = executor.enqueue_request(bystander)
    assert message in error_of(executor, request(PROMPT, logits_post_processor=callback))
    assert bits(results_of(executor, bystander_id)) == bits([run(executor, bystander)])


def test_a_callback_may_call_the_executor(executor):
    def cancel_after_two(request_id, _, ids, *rest):
        if len(ids[0]) == len(PROMPT) + 2:
            executor.cancel_request(request_id)

    result = run(executor, request(PROMPT, logits_post_processor=cancel_after_two))
    assert (len(result.output_token_ids[0]), result.finish_reasons) == (2, [tl.FinishReason.CANCELLED])
