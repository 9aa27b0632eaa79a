"""A real server on the shared executor, with the Python client and with bare sockets."""

import asyncio
import socket
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import tokenloom as tl
from tokenloom.bindings.ipc import connection, sender
from tokenloom.bindings.ipc.framing import HEADER, MAX_FRAME_BYTES

from helpers import (
    DEADLINE_S,
    ENDLESS,
    VOCAB,
    assert_blocks_come_back,
    assert_cancelled_enqueues_leave_nothing,
    mixed_requests,
    prompt_of,
    request,
    results_of,
    run,
    wait_until,
)
from ipc_calls import Bare


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        yield Path(folder) / "socket"


@contextmanager
def serving(executor, path):
    async def enter(core):
        return await tl.IpcServer(core, path).__aenter__()

    server = executor.run_task(enter).result(DEADLINE_S)
    try:
        yield server
    finally:
        executor.run_task(lambda _: server.__aexit__()).result(DEADLINE_S)


@pytest.fixture
def server(executor, path):
    with serving(executor, path) as server:
        yield server


async def results_from(client, request_id):
    responses = []
    while not (responses and responses[-1].is_last):
        responses += await asyncio.wait_for(client.await_responses(request_id), DEADLINE_S)
    return [response.result for response in responses]


def by_sequence(results):
    return sorted(results, key=lambda result: result.sequence_index)


async def test_the_python_client_gives_the_executors_own_results(server, executor, path):
    requests = [
        *mixed_requests(),
        request(prompt_of(9), streaming=True, beam_width=2, top_log_probs=2, return_prompt_log_probs=True),
        request(prompt_of(9), end_id=7, embedding_bias=50.0 * torch.eye(VOCAB)[7], exclude_input_from_output=False),
    ]
    expected = [by_sequence(results_of(executor, each)) for each in executor.enqueue_requests(requests)]
    async with tl.IpcClient(path) as client:
        assert client.model_info == executor.model_info and await client.can_enqueue_requests()
        assert await client.enqueue_requests(requests) == list(range(1, 11))
        assert [by_sequence(await results_from(client, each)) for each in range(1, 11)] == expected
        assert [result async for result in client.stream(requests[1])] == expected[1]
        assert "already been processed" in (await client.await_responses(3))[0].error_msg
        (stats,) = await client.get_latest_iteration_stats()
        assert (stats.num_active_requests, await client.get_latest_iteration_stats()) == (0, [])


async def test_the_python_client_cancels_and_is_refused_as_the_executor_is(server, executor, path):
    async with tl.IpcClient(path) as client:
        request_id = await client.enqueue_request(request([5], ENDLESS, client_id=77))
        assert await client.await_responses(request_id, 0.01) == []
        await client.cancel_request(request_id)
        assert await client.get_num_responses_ready() == 1
        (response,) = await client.await_responses()
        assert (response.client_id, response.result.finish_reasons) == (77, [tl.FinishReason.CANCELLED])

        (response,) = await client.await_responses(await client.enqueue_request(request([VOCAB])))
        assert f"input_token_ids holds {VOCAB}" in response.error_msg
        with pytest.raises(tl.InvalidRequestError):
            response.result  # noqa: B018
        for options, error in [
            ({"logits_post_processor_name": "nobody"}, "processor_map"),
            ({"return_context_logits": True}, "return_context_logits"),
            ({"logits_post_processor": print}, "logits_post_processor"),
            ({"embedding_bias": [0.5] * 10**6}, "one call may have"),
            ({"max_tokens": 10**30}, "too large"),
        ]:
            with pytest.raises(tl.InvalidArgumentError, match=error):
                await client.enqueue_requests([request([5], ENDLESS), request([5], **options)])
        with pytest.raises(tl.UnsupportedError, match="tokenizer"):
            await client.get_tokenizer()

        async for _ in client.stream(request([5], ENDLESS)):
            break
        await asyncio.to_thread(assert_blocks_come_back, executor)
        waiter = asyncio.ensure_future(client.await_responses(await client.enqueue_request(request([5], ENDLESS))))
        await asyncio.sleep(0.01)
    assert (await waiter)[0].result.finish_reasons == [tl.FinishReason.CANCELLED]
    assert not await client.can_enqueue_requests()


async def test_a_client_whose_server_goes_away_is_answered(executor, path):
    with pytest.raises(tl.WorkerError, match="Cannot connect"):
        await (client := tl.IpcClient(path)).start()
    with serving(executor, path) as server:
        request_id = await client.enqueue_request(request([5], ENDLESS))
        executor.run_task(lambda _: server.drain(0)).result(DEADLINE_S)
        assert not path.exists() and not await client.can_enqueue_requests()
        with pytest.raises(tl.WorkerError, match="shutting down"):
            await client.enqueue_request(request([5]))
    assert (await results_from(client, request_id))[-1].finish_reasons == [tl.FinishReason.CANCELLED]
    with pytest.raises(tl.WorkerError, match="was closed"):
        await client.enqueue_request(request([5]))
    await client.shutdown()


def test_every_token_event_has_one_token_the_end_token_too(server, executor, path):
    options = {"top_k": 9, "seed": 3}
    whole = run(executor, request([5, 6], 6, top_log_probs=2, return_prompt_log_probs=True, **options))
    (tokens,), client = whole.output_token_ids, Bare(path)
    last = max(i for i, token in enumerate(tokens) if token not in tokens[:i])
    output = {"return_log_probs": True, "top_log_probs": 2, "return_prompt_log_probs": True}
    client.enqueue(sampling=options, output=output, end_id=[tokens[last]])
    events = client.events()
    assert [(each["token"], each["log_prob"], dict(each["top_log_probs"])) for each in events] == list(
        zip(tokens, whole.log_probs[0], whole.top_log_probs[0], strict=True)
    )[: last + 1]
    assert [each.get("prompt_log_probs") for each in events] == [whole.prompt_log_probs] + [None] * last
    assert [each.get("finish_reason") for each in events] == [None] * last + ["end_id"]
    client.enqueue(max_tokens=1)
    greedy, _ = whole.top_log_probs[0][0]
    assert client.events() == [{"type": "token", "id": 1, "token": greedy, "finish_reason": "length", "is_final": True}]


def test_each_connection_has_its_own_requests_and_closing_cancels_them(server, executor, path):
    first, second = Bare(path), Bare(path)
    first.enqueue(reply="final")
    assert first.read() == {"type": "ok"}
    assert second.call("cancel", id=1) == {"type": "ok"}
    second.enqueue(max_tokens=3)
    assert len(second.events()) == 3
    assert second.call("stats")["stats"]["num_active_requests"] == 1
    first.enqueue()
    assert first.read() == {"type": "error", "kind": "invalid", "message": "id=1 is in use on this connection"}
    first.close()
    assert_blocks_come_back(executor)


def test_a_reader_that_falls_behind_is_dropped_and_delays_nobody(server, executor, path, monkeypatch):
    monkeypatch.setattr(sender, "MAX_UNREAD_BYTES", 100_000)
    slow, other = Bare(path), Bare(path)
    slow.enqueue(sampling={"top_k": 5, "num_return_sequences": 16}, output={"top_log_probs": 100})
    wait_until(lambda: (other.call("stats")["stats"] or {}).get("num_active_requests"))
    other.enqueue(max_tokens=50)
    assert len(other.events()) == 50
    assert_blocks_come_back(executor)
    assert len(slow.file.read()) < 2_000_000


def frame(body):
    return HEADER.pack(len(body)) + body


@pytest.mark.parametrize(
    ("version", "data", "message"),
    [
        (1, HEADER.pack(MAX_FRAME_BYTES + 1), "over the limit of 8388608"),
        (1, frame(b"\x82\xa1x" + b"\x91" * 500_000 + b"\x01\xa4type\xa5stats"), "nested too deeply"),
        (1, frame(b"\xc1garbage"), "not MessagePack"),
        (1, frame(b""), "not MessagePack"),
        (1, frame(b"\x81\xa4type\xa5stats")[:-2], None),
        (None, b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (None, frame(b"\x81\xa4type\xa5stats"), "must be a hello"),
        (None, frame(b"\x82\xa4type\xa5hello\xa7version\x02"), "version=2: this server speaks version 1"),
    ],
    ids=["oversized", "nested", "garbage", "empty", "truncated", "http", "no hello", "version"],
)
def test_a_bad_frame_ends_its_own_connection_alone(server, path, version, data, message):
    good, bad = Bare(path), Bare(path, version)
    good.enqueue(max_tokens=40)
    bad.socket.sendall(data)
    if message:
        assert (error := bad.read())["kind"] == "protocol" and message in error["message"]
    else:
        bad.socket.shutdown(socket.SHUT_WR)
    assert bad.read() is None
    assert len(good.events()) == 40


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"top_k": 5}, "invalid", "unknown field `top_k`"),
        ({"sampling": {"topk": 5}}, "invalid", "no field 'topk'"),
        ({"sampling": {"top_p": 2.0}}, "invalid", "top_p=2.0"),
        ({"sampling": {"beam_width": 2}}, "invalid", "beam_width=2"),
        ({"bad_words": [[5]] * 4097}, "invalid", "bad_words has 4097"),
        ({"max_tokens": "many"}, "invalid", "max_tokens"),
        ({"output": {"return_generation_logits": True}}, "unsupported", "return_generation_logits"),
        ({"sampling": {"num_return_sequences": 9}}, "overloaded", "8 sequences"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_connection_goes_on(server, path, monkeypatch, fields, kind, message):
    monkeypatch.setattr(connection, "MAX_OPEN_SEQUENCES", 8)
    client = Bare(path)
    client.enqueue(**fields)
    assert (error := client.read())["kind"] == kind and message in error["message"]
    assert client.call("health") == {"type": "health", "healthy": True}


def test_a_stale_socket_file_is_replaced_and_no_other_file_is(executor, path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serving(executor, path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(tl.InvalidArgumentError, match="another server is listening"), serving(executor, path):
            pass
        assert Bare(path).hello["vocab_size"] == VOCAB
    path.write_text("precious")
    with pytest.raises(tl.InvalidArgumentError, match="not a socket"), serving(executor, path):
        pass
    assert path.read_text() == "precious"


async def test_an_enqueue_that_is_cancelled_leaves_nothing_running(server, executor, path):
    async with tl.IpcClient(path) as client:
        await assert_cancelled_enqueues_leave_nothing(client)
        await asyncio.to_thread(assert_blocks_come_back, executor)
        assert await client.await_responses(0.0) == []


async def test_a_long_stream_is_sent_in_increments_and_read_whole(server, executor, path):
    scores = {"top_log_probs": 2, "return_prompt_log_probs": True, "num_return_sequences": 2}
    asked = request(prompt_of(300), 300, streaming=True, top_k=5, seed=1, embedding_bias={7: 1.5}, **scores)
    async with tl.IpcClient(path) as client:
        assert by_sequence([x async for x in client.stream(asked)]) == by_sequence(list(executor.stream(asked)))
    bare = Bare(path)
    bare.enqueue(
        max_tokens=5,
        reply="results",
        incremental=True,
        output={"return_log_probs": True, "return_prompt_log_probs": True},
    )
    assert [(len(x["log_probs"][0]), "prompt_log_probs" in x) for x in bare.events()] == [(1, True)] + [(1, False)] * 4


async def test_connections_past_the_limit_are_told_so(server, path, monkeypatch):
    monkeypatch.setattr("tokenloom.bindings.ipc.server.MAX_CONNECTIONS", 1)
    first = Bare(path)
    assert Bare(path, version=None).read() == {
        "type": "error",
        "kind": "overloaded",
        "message": "A server takes 1 connections",
    }
    with pytest.raises((tl.QueueFullError, tl.WorkerError)):
        await tl.IpcClient(path).start()
    assert first.call("health")["healthy"]


@pytest.mark.parametrize("ending", ["a bad frame", "a half-close"])
def test_a_client_that_is_behind_gets_its_last_frames(server, executor, path, caplog, ending):
    client = Bare(path)
    client.enqueue(max_tokens=400, output={"top_log_probs": 100})  # more than the socket holds
    assert_blocks_come_back(executor)
    client.socket.sendall(frame(b"\xc1")) if ending == "a bad frame" else client.socket.shutdown(socket.SHUT_WR)
    types = [each["type"] for each in iter(client.read, None)]
    assert (types.count("token"), types[-1]) == (400, "error" if ending == "a bad frame" else "token")
    wait_until(lambda: not server._connections)
    assert "Error" not in caplog.text


def test_whole_histories_wait_unencoded_for_a_reader_that_is_behind(server, executor, path, monkeypatch):
    monkeypatch.setattr(sender, "MAX_UNREAD_BYTES", 1_000_000)
    monkeypatch.setattr(sender, "MAX_AHEAD_BYTES", 100_000)
    client = Bare(path)
    client.enqueue(max_tokens=800, reply="results", output={"return_log_probs": True})  # 2.9 MB of events
    assert_blocks_come_back(executor)
    assert [len(event["log_probs"][0]) for event in client.events()] == list(range(1, 801))
