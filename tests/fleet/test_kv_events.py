"""KV cache events as a router uses them: their hashes, and subscriptions in the process and over IPC."""

import asyncio
import hashlib
import shutil
import struct
from contextlib import closing

import psutil
import pytest

import tokenloom as tl
from tokenloom.api.kv_events import (
    KVCacheCreatedData,
    KVCacheRemovedData,
    KVCacheStoredData,
    KVCacheUpdatedData,
    hash_block,
    hash_salt,
)
from tokenloom.kvcache.scope import Scope

from helpers import DEADLINE_S, Engine, prompt_of, request
from ipc_calls import Bare
from routers import socket_path

PROMPT = prompt_of(40)


def with_events(max_size=1000, **fields):
    return {"kv_cache_config": tl.KvCacheConfig(event_buffer_max_size=max_size, **fields)}


def stored_by(engine, **options):
    engine.scheduler.cache.pool.events.clear()
    engine.finish(engine.add(request(PROMPT, 1, **options)))
    (stored,) = engine.scheduler.cache.pool.events
    return stored


def hashes_in(stored):
    return [block.block_hash for block in stored.blocks]


class Index:
    """What a router keeps: each block's parent, tokens and priority. It checks that the events make sense in order."""

    def __init__(self, log):
        self.blocks, self.num_resets, self.last_id = {}, 0, -1
        self._batches = log.subscribe()

    async def read_until(self, condition):
        async with asyncio.timeout(DEADLINE_S):
            while not condition(self):
                for event in await anext(self._batches):
                    self._apply(event.data)
                    self.last_id = event.event_id
        return self

    async def read_until_it_has(self, prompt):
        return await self.read_until(lambda _: hash_block(0, prompt[:16]) in self.blocks)

    def _apply(self, data):
        match data:
            case KVCacheCreatedData():
                self.blocks, self.num_resets = {}, self.num_resets + 1
            case KVCacheStoredData(parent, blocks):
                for block in blocks:
                    assert block.block_hash not in self.blocks and (parent is None or parent in self.blocks)
                    self.blocks[block.block_hash], parent = [parent, block.tokens, block.priority], block.block_hash
            case KVCacheRemovedData(block_hashes):
                for block_hash in block_hashes:
                    del self.blocks[block_hash]
            case KVCacheUpdatedData(block_hash, priority):
                self.blocks[block_hash][2] = priority.new_value


async def compute(executor, prompt, **options):
    async for _ in executor.stream(request(prompt, 1, **options)):
        pass


def test_a_router_can_work_out_the_hashes_as_the_manual_says(tiny):
    def digest(data):
        return hashlib.sha256(data).digest()[:8]

    engine = Engine(tiny, **with_events())
    for salt in None, 0, 2**64 - 1:
        root = bytes(8) if salt is None else digest(b"salt:" + struct.pack("<Q", salt))
        chain = [root]
        for tokens in PROMPT[:16], PROMPT[16:32], PROMPT[32:]:
            chain.append(digest(chain[-1] + struct.pack(f"<{len(tokens)}I", *tokens)))
        root, *expected = (int.from_bytes(each, "little") for each in chain)
        stored = stored_by(engine, cache_salt_id=salt)
        assert (hashes_in(stored), stored.salt_hash) == (expected, None if salt is None else root)


def test_the_hashes_are_those_of_every_process_and_release():
    assert hash_salt(9) == 16251045508704045445
    assert hash_block(hash_salt(9), [504, 3426]) == 15365793140078396360
    assert Scope(9, 1, "digest", b"input", "long rope").root_hash == 10157514477679024971


def test_an_adapters_hashes_go_by_its_task_id_and_content_and_not_by_its_folder(tiny, tiny_adapters, tmp_path):
    first, second = (each.config.path for each in tiny_adapters[:2])
    engine, elsewhere = Engine(tiny, **with_events()), Engine(tiny, **with_events())
    cases = [
        {},
        {"cache_salt_id": 1},
        {"lora_config": tl.LoraConfig(1, path=first)},
        {"lora_config": tl.LoraConfig(1, path=first), "cache_salt_id": 1},
        {"lora_config": tl.LoraConfig(2, path=first)},
        {"lora_config": tl.LoraConfig(1, path=second)},
    ]
    stored = [stored_by(engine, **case) for case in cases]
    assert len({block_hash for each in stored for block_hash in hashes_in(each)}) == 3 * len(cases)
    assert [{block.lora_id for block in each.blocks} for each in stored] == [{None}, {None}, {1}, {1}, {2}, {1}]
    assert stored[3].salt_hash == stored[1].salt_hash == hash_salt(1)
    copy = shutil.copytree(first, tmp_path / "copy")
    assert stored_by(elsewhere, lora_config=tl.LoraConfig(1, path=copy)) == stored[2]


async def test_early_late_and_slow_subscribers_agree_in_the_process_and_over_ipc(tiny):
    keep = tl.KvCacheRetentionConfig([tl.KvCacheRetentionConfig.TokenRangeRetentionConfig(0, 16, 90)])
    async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(**with_events(8, max_tokens=128))) as executor:
        log = await executor.get_kv_cache_event_manager()
        eager, slow = [await Index(log).read_until(lambda index: index.num_resets) for _ in range(2)]
        with socket_path() as path:
            server = tl.IpcServer(executor, path, kv_events=True)
            async with server, tl.IpcClient(path) as early, tl.IpcClient(path) as late:
                remote = Index(await early.get_kv_cache_event_manager())
                for seed in range(8):  # more than the cache holds
                    await compute(early, prompt := prompt_of(40, seed))
                    await eager.read_until_it_has(prompt)
                await compute(executor, prompt[:17], kv_cache_retention_config=keep)
                await eager.read_until(lambda _: eager.blocks[hash_block(0, prompt[:16])][2] == 90)

                remote_log = await late.get_kv_cache_event_manager()
                assert remote_log.tokens_per_block == 16
                for index in remote, slow, Index(remote_log), Index(log):
                    await index.read_until(lambda index: index.blocks == eager.blocks)
                    assert index.last_id == eager.last_id
                assert (eager.num_resets, slow.num_resets) == (1, 2) and 0 < len(eager.blocks) <= 8

                await executor.reset_prefix_cache()
                await remote.read_until(lambda index: not index.blocks)
                assert len(await log.get_latest_events(0)) == 8  # subscribers take nothing from the buffer

                with closing(await asyncio.to_thread(Bare, path)) as bare:
                    assert "kv_events" in bare.hello["extensions"]
                    assert (await asyncio.to_thread(bare.call, "subscribe"))["type"] == "subscribed"
                    (created,) = (await asyncio.to_thread(bare.read))["events"]
                    assert created["data"] == {"type": "KVCacheCreatedData", "num_blocks_per_cache_level": [8]}
                    assert (await asyncio.to_thread(bare.call, "subscribe"))["kind"] == "invalid"


@pytest.mark.slow
async def test_a_restart_empties_the_index_and_brings_the_same_hashes_and_a_shutdown_ends_the_events(tiny):
    async with tl.AsyncExecutor(tiny, tl.ExecutorConfig(**with_events())) as executor:
        index = Index(await executor.get_kv_cache_event_manager())
        await compute(executor, PROMPT)
        before = dict((await index.read_until_it_has(PROMPT)).blocks)
        psutil.Process(executor.worker_pids[0]).kill()
        assert (await index.read_until(lambda _: index.num_resets == 2)).blocks == {}
        await compute(executor, PROMPT)
        assert (await index.read_until_it_has(PROMPT)).blocks == before
    with pytest.raises(StopAsyncIteration):
        await index.read_until(lambda _: False)


def test_ipc_sends_no_events_unless_it_is_told_to_and_they_are_on(executor):
    async def check(core):
        with socket_path() as path:
            async with tl.IpcServer(core, path), tl.IpcClient(path) as client:
                with pytest.raises(tl.UnsupportedError, match="--kv-events"):
                    await client.get_kv_cache_event_manager()
                with closing(await asyncio.to_thread(Bare, path)) as bare:
                    assert (await asyncio.to_thread(bare.call, "subscribe"))["kind"] == "unsupported"
            with pytest.raises(tl.TokenloomError, match="event_buffer_max_size"):
                await tl.IpcServer(core, path, kv_events=True).__aenter__()

    executor.run_task(check).result(DEADLINE_S)
