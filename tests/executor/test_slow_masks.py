"""Guides whose masks are slow: only their own rows wait, and their tokens do not change."""

import asyncio
import random
import socket
import threading
from collections import defaultdict

import pytest

import tokenloom as tl
from tokenloom.executor.intake import Intake
from tokenloom.messages.channel import Channel
from tokenloom.messages.commands import Cancel, EditedLogits, Enqueue
from tokenloom.messages.events import Token
from tokenloom.messages.reports import LogitsToEdit, Report
from tokenloom.sampling import masks
from tokenloom.workers.batcher import Batcher

from helpers import DEADLINE_S, Engine, holder_of, request

AMBIGUOUS = 'root ::= s\ns ::= s s | [a-z ] | ""'


def guided(grammar, max_tokens, **options):
    params = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.EBNF_GRAMMAR, grammar)
    return request([5, 6, 7], max_tokens, guided_decoding_params=params, top_p=1, seed=0, **options)


@pytest.fixture(scope="module")
def runner(wordy):
    return Engine(wordy).runner


class Caller:
    """Talks to a batcher in this process, and keeps its `Token` events by request."""

    def __init__(self, runner):
        self.runner, self.config, self.tokens, self._reports = (
            runner,
            tl.ExecutorConfig(),
            defaultdict(list),
            asyncio.Queue(),
        )

    async def __aenter__(self):
        ours, theirs = socket.socketpair()
        self._serving = asyncio.create_task(Batcher(holder_of(self.runner), self.config).run(theirs))
        self.channel = Channel(Report, lambda _, message: self._reports.put_nowait(message))
        await asyncio.get_running_loop().create_unix_connection(lambda: self.channel, sock=ours)
        return self

    async def __aexit__(self, *_):
        self.channel.close()
        await asyncio.wait_for(self._serving, DEADLINE_S)

    def enqueue(self, request_id, asked, has_callback=False):
        self.channel.send(Enqueue([Intake(self.config, self.runner.limits).make_job(request_id, asked, has_callback)]))

    async def finished(self, request_id):
        while not any(token.reason for token in self.tokens[request_id]):
            report = await asyncio.wait_for(self._reports.get(), DEADLINE_S)
            if isinstance(report, LogitsToEdit):
                self.channel.send(EditedLogits(report.ticket, {row.entry: row.logits for row in report.rows}))
            for event in getattr(report, "events", ()):
                if isinstance(event, Token):
                    self.tokens[event.request_id].append(event)
        return self.tokens[request_id]


async def test_only_its_own_rows_wait_for_an_ambiguous_grammar(runner, monkeypatch):
    reached, released, make = threading.Event(), threading.Event(), masks.Cursor.make_mask_alone

    def held(cursor):
        if cursor.grammar.is_ambiguous:
            reached.set()
            assert released.wait(DEADLINE_S)
        make(cursor)

    def compile(guide, compile=runner.compile):
        (grammar := compile(guide)).is_ambiguous = guide.text == AMBIGUOUS
        return grammar

    monkeypatch.setattr(masks.Cursor, "make_mask_alone", held)
    monkeypatch.setattr(runner, "compile", compile)
    async with Caller(runner) as caller:
        caller.enqueue(1, guided(AMBIGUOUS, 1000, num_return_sequences=3, min_tokens=1000))
        assert await asyncio.to_thread(reached.wait, DEADLINE_S)
        caller.enqueue(2, request([1], 20))
        caller.enqueue(3, guided("root ::= [0-9]+", 20, min_tokens=20))
        assert [len(await caller.finished(each)) for each in (2, 3)] == [20, 20]
        caller.channel.send(Cancel(1))
        released.set()
        caller.enqueue(4, request([1], 20))
        await caller.finished(4)


@pytest.mark.parametrize("feature", ["draft", "callback", "logits"])
async def test_a_mask_that_is_made_late_changes_nothing(runner, monkeypatch, feature):
    async def tokens(is_slow, **options):
        monkeypatch.setattr(masks.Grammar, "is_slow", property(lambda _: is_slow()))
        asked = guided("root ::= [a-f ]+", 12, min_tokens=12, repetition_penalty=1.3, top_log_probs=2, **options)
        asked.output_config.return_generation_logits = feature == "logits"
        async with Caller(runner) as caller:
            caller.enqueue(1, asked, has_callback=feature == "callback")
            caller.enqueue(2, request([1], 30))
            return [(each.token, each.log_prob, each.extras) for each in await caller.finished(1)]

    expected = await tokens(lambda: False)
    draft = tl.ExternalDraftTokensConfig([token for token, *_ in expected[:9]]) if feature == "draft" else None
    rng = random.Random(0)
    for is_slow in lambda: True, *[lambda: rng.random() < 0.15] * 3:
        assert await tokens(is_slow, external_draft_tokens_config=draft) == expected
