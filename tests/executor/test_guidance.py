"""Guides on a random model, which nothing but the mask keeps to the rules."""

import asyncio
import json
import os
import re
import signal
import socket
import threading

import jsonschema
import pytest

import tokenloom as tl
from tokenloom.executor.intake import Intake
from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import Cancel, Enqueue
from tokenloom.messages.events import Token
from tokenloom.messages.reports import Report
from tokenloom.workers.batcher import Batcher
from tokenloom.workers.preparation import NUM_THREADS, Preparation

from helpers import (
    DEADLINE_S,
    Engine,
    assert_blocks_come_back,
    bits,
    bits_alone,
    bits_together,
    error_of,
    holder_of,
    request,
    responses_of,
    results_of,
    run,
    wait_until,
)
from schemas import PERSON, SCHEMAS
from servers import tokenizer
from toys import byte_tokenizer

Kind = tl.GuidedDecodingParams.GuideType
SUMS = 'root ::= term ("+" term)? "="\nterm ::= [0-9] | "(" [0-9] "×" [0-9] ")"'  # noqa: RUF001


def guided(kind, guide=None, max_tokens=400, **options):
    params = tl.GuidedDecodingParams(kind, json.dumps(guide) if isinstance(guide, dict) else guide)
    return request([5, 6, 7], max_tokens, guided_decoding_params=params, **{"top_p": 1, "seed": 0} | options)


def text_of(executor, asked):
    return tokenizer().decode(run(executor, asked).output_token_ids[0])


def with_tokenizer():
    """Returns a config that carries the tokenizer, so that the worker need not import transformers to load it."""
    return tl.GuidedDecodingConfig(0, tokenizer_str=tokenizer().backend_tokenizer.to_str())


@pytest.fixture(scope="module")
def llm(wordy):
    with tl.LLM(wordy, guided_decoding_config=with_tokenizer()) as llm:
        yield llm


def test_200_samples_of_ten_schemas_validate(llm):
    params = [tl.SamplingParams(max_tokens=400, n=20, seed=1, guided_json=schema) for schema in SCHEMAS]
    for schema, result in zip(SCHEMAS, llm.generate(["Data:"] * 10, params), strict=True):
        assert len({output.text for output in result.outputs}) > 5
        for output in result.outputs:
            assert output.finish_reason == "stop"
            jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())


def test_regexes_grammars_and_any_json(llm):
    for seed in range(5):
        assert re.fullmatch(
            r"\d{3}-[aü]{2,4}", text_of(llm.executor, guided(Kind.REGEX, "[0-9]{3}-[aü]{2,4}", seed=seed))
        )
        assert re.fullmatch(
            r"((\d|\(\d.\d\))\+?){1,2}=", text_of(llm.executor, guided(Kind.EBNF_GRAMMAR, SUMS, seed=seed))
        )
    bias = [0.0] * 50304
    bias[1] = bias[92] = 12  # a quote and a closing brace
    assert isinstance(json.loads(text_of(llm.executor, guided(Kind.JSON, embedding_bias=bias))), dict)


def test_the_requests_own_end_id_ends_it_and_log_probs_follow_the_mask(llm):
    result = run(llm.executor, guided(Kind.REGEX, "a|b", end_id=[50300], top_log_probs=5))
    assert (result.end_tokens[0].token_id, result.end_tokens[0].log_prob) == (50300, 0)
    assert sorted(map(tokenizer().decode, result.top_log_probs[0][0])) == ["a", "b"]
    assert len(text_of(llm.executor, guided(Kind.REGEX, "[ab]{90}", end_id=tokenizer().encode("a")))) == 90
    assert "min_tokens" in error_of(llm.executor, guided(Kind.REGEX, "a|b", min_tokens=3))


def test_a_tokenizer_with_more_tokens_than_the_model(tiny):
    guidance = tl.GuidedDecodingConfig(0, tokenizer_str=byte_tokenizer().backend_tokenizer.to_str())
    *tokens, _ = Engine(tiny, guided_decoding_config=guidance).run(guided(Kind.REGEX, "[0-9]{5}"))[0]
    assert re.fullmatch(r"\d{5}", byte_tokenizer().decode(tokens))


async def test_work_that_nobody_waits_for_is_dropped(tiny):
    runner, released, compiled, prepared = Engine(tiny).runner, threading.Event(), [], asyncio.Queue()
    runner.compile = lambda guide: compiled.append(guide.text) or released.wait(DEADLINE_S)
    preparation = Preparation(lambda: runner, runner.limits, prepared.put_nowait)
    intake = Intake(tl.ExecutorConfig(), runner.limits)
    for i in range(50):
        preparation.begin(intake.make_job(i, guided(Kind.REGEX, str(i)), False))
        preparation.cancel(i, None)
    preparation.begin(intake.make_job(50, guided(Kind.REGEX, "49"), False))
    await asyncio.sleep(0)
    released.set()
    while not preparation.finish((await asyncio.wait_for(prepared.get(), DEADLINE_S)).request_id):
        pass
    assert "49" in compiled and len(compiled) <= NUM_THREADS + 1


@pytest.mark.slow
def test_a_worker_that_loads_the_tokenizer_itself_gives_the_same_bits(llm, wordy):
    requests = [guided(Kind.JSON_SCHEMA, schema) for schema in SCHEMAS]
    with tl.Executor(wordy, tl.ExecutorConfig(guided_decoding_config=tl.GuidedDecodingConfig(0))) as executor:
        assert bits_together(executor, requests) == bits_alone(llm.executor, requests)


@pytest.mark.slow
def test_guidance_survives_crowds_pauses_drafts_and_a_restart(llm, wordy):
    people = {"type": "array", "items": PERSON, "minItems": 4}
    requests = [guided(Kind.JSON_SCHEMA, people, 150, seed=i, streaming=True) for i in range(3)]
    requests += [guided(Kind.JSON_SCHEMA, PERSON, 150, num_return_sequences=2), request([1], 150)]
    expected = bits_alone(llm.executor, requests)
    policy, tight = tl.SchedulerConfig(tl.CapacitySchedulerPolicy.MAX_UTILIZATION), tl.KvCacheConfig(max_tokens=240)
    config = tl.ExecutorConfig(1, policy, tight, prompt_lookup_tokens=4, guided_decoding_config=with_tokenizer())
    with tl.Executor(wordy, config) as executor:
        assert bits_together(executor, requests) == expected
        stats = executor.get_latest_iteration_stats()
        assert any(each.inflight_batching_stats.num_paused_requests for each in stats)
        assert any(each.specdec_stats and each.specdec_stats.num_accepted_tokens for each in stats)
        ids = executor.enqueue_requests(requests)
        wait_until(lambda: executor.get_num_responses_ready(ids[0]) > 5)
        os.kill(executor.worker_pids[0], signal.SIGKILL)
        assert [bits(results_of(executor, each)) for each in ids] == expected
        assert_blocks_come_back(executor)


BAD = [
    (Kind.REGEX, "(a", "unclosed group"),
    (Kind.REGEX, "a" * 300_000, "the limit is 262144"),
    (Kind.REGEX, "\ud800", "no character"),
    (Kind.REGEX, "(" * 50_000 + ")" * 50_000, "invalid regex"),
    (Kind.JSON_SCHEMA, "{", "EOF"),
    (Kind.JSON_SCHEMA, "[" * 100_000, "recursion"),
    (Kind.JSON_SCHEMA, {"type": "wug"}, "wug"),
    (Kind.JSON_SCHEMA, {"type": "array", "uniqueItems": True}, "uniqueItems"),
    (Kind.JSON_SCHEMA, {"$ref": "other.json"}, "other.json"),
    (Kind.JSON_SCHEMA, {"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
    (Kind.EBNF_GRAMMAR, "root ::= missing", "missing"),
    (Kind.EBNF_GRAMMAR, "root ::= " + "(" * 50_000, "recursion"),
    (Kind.EBNF_GRAMMAR, "start: " + "(" * 50_000 + '"a"' + ")" * 50_000, "nested"),
    (Kind.EBNF_GRAMMAR, "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(9000)), "too deep"),
    (Kind.JSON_SCHEMA, {"$ref": "#/0"} | {str(i): {"$ref": f"#/{i + 1}"} for i in range(7000)}, "too deep"),
    (Kind.JSON_SCHEMA, {"$ref": "#"}, "no text matches"),
]
OUT_OF_TIME = [(Kind.REGEX, "a?" * 100_000, "too complex")]  # spends the compiler's whole allowance of CPU time


@pytest.mark.parametrize("guides", [BAD, pytest.param(OUT_OF_TIME, marks=pytest.mark.slow)], ids=["bad", "out of time"])
def test_a_bad_guide_fails_alone_and_names_its_fault(llm, guides):
    pids, bystander = llm.executor.worker_pids, guided(Kind.REGEX, "[a-z ]{900}", 200)
    bystander_id = llm.executor.enqueue_request(bystander)
    for kind, guide, message in guides:
        (response,) = responses_of(llm.executor, llm.executor.enqueue_request(guided(kind, guide)))
        with pytest.raises(tl.InvalidRequestError, match=f"(?s)guided_decoding_params.*({message})"):
            _ = response.result
    assert [bits(results_of(llm.executor, bystander_id))] == bits_alone(llm.executor, [bystander])
    assert llm.executor.worker_pids == pids


@pytest.mark.slow
def test_a_model_without_a_tokenizer_refuses_guides(executor):
    assert "cannot use the tokenizer" in error_of(executor, guided(Kind.JSON))


async def test_a_slow_grammar_is_compiled_once_and_holds_nobody_else_up(wordy):
    runner, config, released, compiled = Engine(wordy).runner, tl.ExecutorConfig(), threading.Event(), []

    def slowly(guide, compile=runner.compile):
        compiled.append(guide.text)
        assert guide.text != "slow" or released.wait(DEADLINE_S)
        return compile(guide)

    async def next_finished(count):
        finished = set()
        while len(finished) < count:
            events = (await asyncio.wait_for(reports.get(), DEADLINE_S)).events
            finished |= {event.request_id for event in events if isinstance(event, Token) and event.reason}
        return finished

    runner.compile, reports, (ours, theirs) = slowly, asyncio.Queue(), socket.socketpair()
    serving = asyncio.create_task(Batcher(holder_of(runner), config).run(theirs))
    channel = Channel(Report, lambda _, message: reports.put_nowait(message))
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=ours)
    requests = [*(guided(Kind.REGEX, text) for text in ("slow", "slow", "slow", "quick")), request([1], 50)]
    jobs = [Intake(config, runner.limits).make_job(i, each, False) for i, each in enumerate([*requests, requests[0]])]
    channel.send(Enqueue(jobs[:5]))
    channel.send(Cancel(0))
    assert await next_finished(2) == {3, 4}
    released.set()
    assert await next_finished(2) == {1, 2}
    channel.send(Enqueue(jobs[5:]))
    assert (await next_finished(1), sorted(compiled)) == ({5}, ["quick", "slow"])
    channel.close()
    await asyncio.wait_for(serving, DEADLINE_S)
