"""The parts of the Dynamo worker that need no Dynamo. `test_dynamo.py` has the whole, behind the real frontend."""

import struct
import sys

import pytest

import tokenloom as tl
from tokenloom.api.kv_events import (
    KVCacheCreatedData,
    KVCacheEvent,
    KVCacheRemovedData,
    KVCacheStoredBlockData,
    KVCacheStoredData,
    UniqueToken,
    hash_salt,
)
from tokenloom.bindings.dynamo.kv_publisher import KvPublisher
from tokenloom.bindings.dynamo.options import folder_for_frontend, require_decoder
from tokenloom.bindings.dynamo.protocol import read_request
from tokenloom.bindings.dynamo.replies import Reply
from tokenloom.bindings.dynamo.requests import RequestBuilder
from tokenloom.executor.kv_event_log import KvEventLog
from tokenloom.messages.identity import ModelIdentity

from helpers import prompt_of, results_of

PROMPT = prompt_of(10)
FOREIGN_LINK = {"trace_id": "ab" * 16, "span_id": "cd" * 8}


@pytest.fixture
def build(executor):
    builder = RequestBuilder(None, executor.model_info, {"top_k": 5}, {"pirate": 3})
    return lambda **fields: builder.build(read_request({"token_ids": PROMPT} | fields))


def test_a_migrated_request_goes_on_alike_only_thanks_to_its_bookmark(executor, build):
    def chunks_of(**fields):
        sampling = {"seed": -7, "presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
        fields |= {"sampling_options": sampling, "extra_args": {"sampling_options": {"allowed_token_ids": [5, 6, 7]}}}
        reply = Reply(read_request(fields), None)
        return list(map(reply.chunk_for, results_of(executor, executor.enqueue_request(build(**fields)))))

    def tokens_in(chunks):
        return [token for chunk in chunks for token in chunk["token_ids"]]

    whole = chunks_of(token_ids=PROMPT, stop_conditions={"max_tokens": 40})
    so_far = {"token_ids": PROMPT + tokens_in(whole[:10]), "stop_conditions": {"max_tokens": 30}}
    rest = chunks_of(**so_far, migration_link=whole[0]["worker_trace_link"])
    assert tokens_in(rest) == tokens_in(whole[10:]) != tokens_in(chunks_of(**so_far))
    assert rest[-1] == whole[-1] and rest[-1]["completion_usage"]["prompt_tokens"] == len(PROMPT)
    assert rest[0]["worker_trace_link"] == whole[0]["worker_trace_link"]  # for a second migration


def test_defaults_adapters_priorities_and_packed_tokens(build):
    plain = build(sampling_options={"top_k": None}, added_by_a_later_dynamo=None, _HEALTH_CHECK=True)
    assert (plain.sampling_config.top_k, plain.lora_config, plain.cache_salt_id) == (5, None, None)
    assert build(sampling_options={"top_k": -1}).sampling_config.top_k == 0
    assert build(routing={"lora_name": "pirate"}).lora_config == build(model="pirate").lora_config == tl.LoraConfig(3)
    assert build(routing={"priority": 1}).priority > plain.priority > build(routing={"priority": -1}).priority
    assert build(token_ids=struct.pack("<2i", 5, 6)).input_token_ids == [5, 6]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"added_by_a_later_dynamo": 1}, "^added_by_a_later_dynamo is set"),
        ({"prefill_result": {}}, "prefill_result"),
        ({"multi_modal_data": {"image_url": []}}, "multi_modal_data"),
        ({"sampling_options": {"guided_decoding": {"structural_tag": {}}}}, "guided_decoding.structural_tag"),
        ({"sampling_options": {"guided_decoding": {"regex": "a"}}, "require_reasoning": True}, "require_reasoning"),
        ({"sampling_options": {"use_beam_search": True}}, "use_beam_search"),
        ({"sampling_options": {"top_p": 2.0}}, "top_p=2.0"),
        ({"sampling_options": {"n": "two"}}, r"sampling_options\.n"),
        ({"extra_args": {"nvext": {"extra_fields": ["routed_experts"]}}}, "routed_experts"),
        ({"routing": {"lora_name": "parrot"}}, "parrot"),
        ({"migration_link": FOREIGN_LINK, "sampling_options": {"guided_decoding": {"regex": "a"}}}, "continue a guide"),
        ({"migration_link": FOREIGN_LINK, "sampling_options": {"presence_penalty": 1.0}}, "where its prompt ends"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(build, fields, words):
    with pytest.raises(tl.InvalidArgumentError, match=words):
        build(**fields)


async def test_the_router_is_told_only_of_full_blocks_whose_scope_it_can_name():
    def stored(parent, block_hash, length=2, lora_id=None, salt=None):
        block = KVCacheStoredBlockData(block_hash, [UniqueToken(7)] * length, 35, lora_id)
        return KVCacheStoredData(parent, [block], salt and hash_salt(salt))

    class Recorder(list):
        def publish_batch(self, events):
            self.extend(events)
            for data in later:  # they come after the snapshot
                log.put(KVCacheEvent(0, data, 0))
            later.clear()
            log.close()

    log, created = KvEventLog(100, tokens_per_block=2), KVCacheCreatedData([8])
    log.put(KVCacheEvent(0, created, 0))
    log.put(KVCacheEvent(1, stored(None, 2**64 - 1, lora_id=3, salt=5), 0))
    later = [stored(2**64 - 1, 2, length=1), stored(None, 3, salt=6), stored(None, 4), KVCacheRemovedData([2, 3, 4])]
    later.append(created)
    (publisher := KvPublisher(log, {"pirate": 3})).note_salt("tenant", 5)
    await publisher.run(recorder := Recorder())
    assert [(x["type"], x["block_hashes"], x.get("lora_name"), x.get("cache_salt")) for x in recorder] == [
        ("stored", [-1], "pirate", "tenant"),
        ("stored", [4], None, None),
        ("removed", [4], None, None),
        ("removed", [-1], None, None),
    ]


def test_models_that_the_frontend_cannot_serve_are_refused(tiny):
    with pytest.raises(tl.ModelError, match="has an encoder"):
        require_decoder(tl.ModelInfo(8, 8, [], decoder_start_token_id=0))
    with pytest.raises(tl.ModelError, match=r"needs tokenizer\.json"):
        folder_for_frontend(ModelIdentity(tiny), None)
    with pytest.raises(tl.ModelError, match="GGUF"):
        folder_for_frontend(ModelIdentity(tiny, gguf="model.gguf"), None)


@pytest.mark.parametrize(
    "flag", ["--port=1", "--ipc=socket", "--api-key=key", "--max-rows=1", "--parse-special-tokens"]
)
def test_a_flag_of_the_servers_is_refused(as_function, tiny, flag):
    done = as_function("serve", tiny, "--dynamo", flag)
    assert done.returncode == 2 and f"{flag.partition('=')[0]}: not allowed with --dynamo" in done.stderr


def test_without_dynamo_the_command_says_how_to_install_it(as_function, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "dynamo", None)
    done = as_function("serve", tiny, "--dynamo", "--threads=1", "--top-k=3", "--max-seq-len=99")
    assert done.returncode == 1 and 'pip install "tokenloom[dynamo]"' in done.stderr
