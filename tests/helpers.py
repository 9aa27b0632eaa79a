"""What the tests share: tiny models, transformers as the reference, and waits that have deadlines."""

import asyncio
import contextlib
import functools
import logging
import random
import threading
import time
import types

import psutil
import pytest
import torch
import transformers

import tokenloom as tl
from tokenloom.executor.intake import Intake
from tokenloom.executor.launch.fork_servers import SERVER_MODULE
from tokenloom.executor.records import trace
from tokenloom.messages.events import BeamStep, Failed, Token
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.startup.loading import RankLoader

from tiny_models import VOCAB, auto_model
from tiny_models import tiny_model as tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
DEADLINE_S = 90.0
ENDLESS = 30_000  # more tokens than the tiny model makes in the life of a test


@functools.cache
def reference_model(name):
    return auto_model(transformers.AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def reference_logits(model, tokens, encoder_input=None):
    """Returns transformers' logits at each position. `model` is a module, a folder or a hub id."""
    model = model if isinstance(model, torch.nn.Module) else reference_model(model)
    if encoder_input:
        return model(torch.tensor([encoder_input]), decoder_input_ids=torch.tensor([tokens])).logits[0]
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_matches_reference(model, prompt, tokens, log_probs, encoder_input=None):
    """Checks that each token is transformers' greedy choice, and its log prob within 1e-3 of transformers'."""
    expected = reference_logits(model, prompt + tokens, encoder_input).log_softmax(-1)[len(prompt) - 1 : -1]
    assert log_probs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-3)
    assert log_probs == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)


def assert_within_twice_the_error_of_transformers(folder, dtype, requests, outcomes):
    """Checks the largest error in the outcomes' log probs against that of transformers in the same 16-bit type."""
    kind = auto_model(transformers.AutoConfig.from_pretrained(folder))

    def log_probs_by_transformers(dtype):
        model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
        chosen = []
        for sent, (tokens, _) in zip(requests, outcomes, strict=True):
            logits = reference_logits(model, sent.input_token_ids + tokens, sent.encoder_input_token_ids)
            chosen.append(logits[-len(tokens) - 1 : -1].float().log_softmax(1)[range(len(tokens)), tokens])
        return torch.stack(chosen)

    exact, theirs = map(log_probs_by_transformers, (torch.float32, dtype))
    ours = torch.tensor([log_probs for _, log_probs in outcomes])
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


def spread(tp_size, pp_size, **fields):
    """Returns a config that spreads the model over `tp_size * pp_size` ranks."""
    parallel = tl.ParallelConfig(tensor_parallel_size=tp_size, pipeline_parallel_size=pp_size)
    return tl.ExecutorConfig(parallel_config=parallel, **fields)


def prompt_of(length, seed=0):
    """Returns random token ids of the tiny model, the same for the same arguments."""
    rng = random.Random(seed * 100_003 + length)
    return [rng.randrange(3, VOCAB) for _ in range(length)]


def request(prompt, max_tokens=8, **options):
    """Returns a request for log probs, without the prompt echoed. Each option goes to the config that has it."""
    options = {"return_log_probs": True, "exclude_input_from_output": True} | options
    sampling, output = (
        kind(**{name: options.pop(name) for name in kind.__struct_fields__ if name in options})
        for kind in (tl.SamplingConfig, tl.OutputConfig)
    )
    return tl.Request(prompt, max_tokens, sampling_config=sampling, output_config=output, **options)


def mixed_requests():
    """Returns requests that between them hold every kind of state that a pause, a fork or a restart must rebuild."""
    stream = {"streaming": True, "top_p": 0.95}
    return [
        request(prompt_of(1), 40),
        request(prompt_of(70), 30, streaming=True),
        request(prompt_of(70)[:50], 40, top_k=20, seed=7, temperature=1.3),
        request(prompt_of(16), 50, seed=1, repetition_penalty=1.4, frequency_penalty=0.2, **stream),
        request(prompt_of(17), 50, seed=2, top_p_decay=0.9, top_p_reset_ids=9, min_p=0.01, **stream),
        request(prompt_of(33), 45, seed=3, no_repeat_ngram_size=2, min_tokens=30, end_id=list(range(10)), **stream),
        request(prompt_of(20), 25, seed=4, num_return_sequences=3, presence_penalty=1, **stream),
        request(prompt_of(30), 18, beam_width=3, repetition_penalty=1.2),
    ]


def responses_of(executor, request_id):
    """Waits for a request to end, and returns all its unread responses."""
    responses = []
    while not (responses and responses[-1].is_last):
        ready = executor.await_responses(request_id, DEADLINE_S)
        assert ready, f"request {request_id} did not answer in time"
        responses += ready
    return responses


def results_of(executor, request_id):
    return [response.result for response in responses_of(executor, request_id)]


def run(executor, request):
    """Enqueues a request, and returns its final result."""
    return results_of(executor, executor.enqueue_request(request))[-1]


def error_of(executor, request):
    """Enqueues a request that must fail, and returns its error message."""
    return responses_of(executor, executor.enqueue_request(request))[-1].error_msg


def bits(results):
    """Returns each sequence's tokens and log probs, streamed or not, for exact comparison."""
    tokens, log_probs = {}, {}
    for result in results:
        is_delta = len(result.output_token_ids) == 1
        earlier = tokens.get(result.sequence_index, [[]])[0] if is_delta else []
        tokens[result.sequence_index] = [earlier + beam for beam in result.output_token_ids]
        log_probs[result.sequence_index] = result.log_probs, result.cum_log_probs
    return tokens, log_probs


def bits_together(executor, requests):
    """Enqueues the requests at once, so that they share a batch, and returns the `bits` of each."""
    return [bits(results_of(executor, request_id)) for request_id in executor.enqueue_requests(requests)]


def bits_alone(executor, requests):
    """Runs the requests one after another, and returns the `bits` of each."""
    return [bits_together(executor, [each])[0] for each in requests]


def warnings_in(caplog):
    return [text for name, level, text in caplog.record_tuples if (name, level) == ("tokenloom", logging.WARNING)]


def wait_until(condition, timeout_s=DEADLINE_S):
    """Polls `condition` and returns its first true value, or fails the test at the deadline."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def assert_blocks_come_back(executor):
    """Waits for the executor to be idle, and checks that every KV block is free."""

    def idle_stats():
        stats = executor.get_latest_iteration_stats()
        return stats and not stats[-1].num_active_requests and not stats[-1].num_queued_requests and stats[-1]

    blocks = wait_until(idle_stats).kv_cache_stats
    assert (blocks.free_num_blocks, blocks.used_num_blocks) == (blocks.max_num_blocks, 0)


async def assert_cancelled_enqueues_leave_nothing(executor):
    """Cancels an enqueue after each number of the loop's turns. What it started would run on, as nobody has its id."""
    num_cancelled = 0
    for num_turns in range(12):
        enqueuing = asyncio.create_task(executor.enqueue_request(request(prompt_of(5), ENDLESS, streaming=True)))
        for _ in range(num_turns):
            await asyncio.sleep(0)
        num_cancelled += enqueuing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await executor.cancel_request(request_id := await enqueuing)
            await executor.await_responses(request_id)
    assert [result async for result in executor.stream(request(prompt_of(5)))][-1].is_final
    assert num_cancelled > 1 and await executor.await_responses(0.0) == []


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fork_servers_of(pid):
    def is_server(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return SERVER_MODULE in child.cmdline()

    return list(filter(is_server, psutil.Process(pid).children()))


def ranks_under(pid):
    """The ranks that the fork servers of a process have forked, oldest first."""
    return [rank for server in fork_servers_of(pid) for rank in server.children()]


def stuck_ranks(folder, count):
    """Waits until `count` ranks of `stuck_rank.py` are loading `folder`, and returns their pids."""
    wait_until(lambda: len(list(folder.iterdir())) == count)
    return [int(file.name) for file in folder.iterdir()]


class Gate:
    """A logits callback that lets `num_free` tokens through, then holds its request until the `with` block ends."""

    def __init__(self, num_free=0):
        self.num_free, self.reached, self.opened = num_free, threading.Event(), threading.Event()

    def __call__(self, *_):
        self.num_free -= 1
        if self.num_free < 0:
            self.reached.set()
            assert self.opened.wait(DEADLINE_S)

    def wait(self):
        assert self.reached.wait(DEADLINE_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opened.set()


def holder_of(runner):
    """Returns what a batcher needs of a rank, around the runner of an `Engine`."""
    return types.SimpleNamespace(runner=runner, limits=runner.limits, close=lambda: None)


class Engine:
    """Runs the scheduler and the model in the test's own process, which starts quickly and can be stepped by hand."""

    def __init__(self, model, process_group=None, **config):
        config = tl.ExecutorConfig(**{"device": "cpu"} | config)
        self.runner = RankLoader(config, process_group or ProcessGroup()).load(str(model), lambda *_: None)
        self.scheduler = Scheduler(config, self.runner.limits)
        self._intake, self._num_added = Intake(config, self.runner.limits), 0

    def add(self, request):
        self._num_added += 1
        adapter = self._intake.register_adapter(request)
        job = self._intake.make_job(self._num_added, request, False, adapter)
        job.adapter = adapter and self.runner.read_adapter(adapter.file)
        job.decoding.grammar = job.decoding.guide and self.runner.compile(job.decoding.guide)
        self.scheduler.add(job)
        return self._num_added

    def step(self):
        if plan := self.scheduler.schedule(0.0):
            while plan.draft_step:
                self.scheduler.commit_draft(plan, self.runner.guess(plan.draft_step))
            self.scheduler.commit(plan, result := self.runner.launch(plan.step).wait())
            for row in result.postponed:
                row.mask.result(DEADLINE_S)
                self.scheduler.accept(plan, row.sample())
        return plan

    def finish(self, request_id):
        """Steps until idle. Returns a request's tokens and log probs, a list of those for beams, or its error."""
        while self.step():
            pass
        events = [event for event in self.scheduler.events if event.request_id == request_id]
        if isinstance(events[-1], Failed):
            return events[-1].message
        if isinstance(events[-1], BeamStep):
            first = max(i for i, event in enumerate(events) if isinstance(event, BeamStep) and not event.step)
            nodes = [node for event in events[first:] if isinstance(event, BeamStep) for node in event.nodes]
            return [(track.tokens, track.log_probs) for track in (trace(nodes, leaf) for leaf in events[-1].leaves)]
        tokens = [event for event in events if isinstance(event, Token)]
        return [event.token for event in tokens], [event.log_prob for event in tokens]

    def run(self, request):
        return self.finish(self.add(request))
