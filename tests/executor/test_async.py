"""AsyncExecutor on the caller's own loop."""

import asyncio
import contextlib

import pytest
import pytest_asyncio

import tokenloom as tl
from tokenloom.executor import delivery

from helpers import (
    DEADLINE_S,
    ENDLESS,
    assert_cancelled_enqueues_leave_nothing,
    bits,
    bits_alone,
    is_gone,
    mixed_requests,
    prompt_of,
    request,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = prompt_of(7)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def executor(tiny):
    async with tl.AsyncExecutor(tiny, executor_config=tl.ExecutorConfig(4)) as executor:
        yield executor


async def until_idle(executor):
    async with asyncio.timeout(DEADLINE_S):
        while not (stats := await executor.get_latest_iteration_stats()) or stats[-1].num_active_requests:
            await asyncio.sleep(0.01)
    return stats[-1]


async def test_concurrent_streams_are_private_and_equal_solo(executor, solo):
    async def collect(each):
        return bits([result async for result in executor.stream(each)])

    thief = asyncio.create_task(executor.await_responses())
    assert await asyncio.gather(*map(collect, mixed_requests())) == bits_alone(solo, mixed_requests())
    assert not thief.done()
    thief.cancel()


async def test_a_cancelled_wait_loses_no_response(executor):
    short, long = await executor.enqueue_requests([request(PROMPT, 1), request(PROMPT, ENDLESS)])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(executor.await_responses([short, long]), 0.3)
    await executor.cancel_request(long)
    assert await executor.get_num_responses_ready(long) == 1
    ready = await executor.await_responses([short, long], DEADLINE_S)
    assert [each[0].result.finish_reasons[0].name for each in ready] == ["LENGTH", "CANCELLED"]


@pytest.mark.parametrize("how", ["break", "cancel", "cancel at once"])
async def test_leaving_a_stream_cancels_it(executor, how):
    async def read():
        async for _ in executor.stream(tl.Request(PROMPT, ENDLESS)):
            if how == "break":
                break

    await executor.get_latest_iteration_stats()
    task = asyncio.create_task(read())
    if how != "break":
        await asyncio.sleep(0.1 if how == "cancel" else 0)
        task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    await executor.await_responses(await executor.enqueue_request(request(PROMPT, 1)), DEADLINE_S)
    assert (await until_idle(executor)).iter < ENDLESS


async def test_another_loop_is_refused(executor):
    with pytest.raises(tl.TokenloomError, match="event loop that started it"):
        await asyncio.to_thread(asyncio.run, executor.enqueue_request(request(PROMPT)))


async def test_a_stream_raises_its_error(executor):
    with pytest.raises(tl.RequestError, match="holds 999"):
        await anext(executor.stream(request([999])))


async def test_the_first_call_starts_it_and_shutdown_ends_open_streams(tiny):
    executor = tl.AsyncExecutor(tiny)
    stream = executor.stream(tl.Request(PROMPT, ENDLESS))
    await anext(stream)
    await asyncio.gather(executor.shutdown(), executor.shutdown())
    assert [result async for result in stream][-1].finish_reasons == [tl.FinishReason.CANCELLED]
    assert not await executor.can_enqueue_requests()
    assert is_gone(*executor.worker_pids)


async def test_shutdown_during_the_load(tiny):
    executor = tl.AsyncExecutor(tiny)
    starting = asyncio.create_task(executor.start())
    async with asyncio.timeout(DEADLINE_S):
        while not executor.worker_pids:
            await asyncio.sleep(0.01)
    await executor.shutdown()
    with pytest.raises(tl.ShutdownError):
        await starting
    assert is_gone(*executor.worker_pids)


async def test_an_enqueue_that_is_cancelled_leaves_nothing_running(executor):
    await assert_cancelled_enqueues_leave_nothing(executor)
    await until_idle(executor)


async def test_a_list_longer_than_one_message_runs_whole_and_can_be_cancelled_at_once(executor, monkeypatch):
    monkeypatch.setattr(delivery, "TOKENS_PER_MESSAGE", 1)
    *ids, last = await executor.enqueue_requests([request(PROMPT, 2)] * 20 + [request(PROMPT, ENDLESS)])
    await executor.cancel_request(last)
    finals = [responses[-1].result for responses in await executor.await_responses([*ids, last], DEADLINE_S)]
    assert [len(final.output_token_ids[0]) for final in finals[:-1]] == [2] * 20
    await until_idle(executor)


async def test_calls_of_several_requests_leave_room_in_the_queue(tiny):
    async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(max_batch_size=1, max_queue_size=32)) as executor:
        await executor.await_responses(await executor.enqueue_request(request(PROMPT, ENDLESS, streaming=True)))
        await executor.enqueue_requests([request(PROMPT)] * 29, as_one_call=True)
        with pytest.raises(tl.QueueFullError):
            await executor.enqueue_requests([request(PROMPT)] * 2, as_one_call=True)
        await executor.enqueue_requests([request(PROMPT)] * 3)


async def test_requests_of_one_call_let_a_later_one_go_first(tiny):
    async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(max_batch_size=2)) as executor, asyncio.timeout(DEADLINE_S):
        ids = await executor.enqueue_requests([request(PROMPT, ENDLESS, streaming=True)] * 3, as_one_call=True)
        await executor.await_responses(ids[:2])
        assert [result async for result in executor.stream(request(PROMPT, 5))][-1].is_final
        assert not any(each.is_last for each in await executor.await_responses())
