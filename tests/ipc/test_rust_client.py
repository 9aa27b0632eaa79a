"""The Rust client against a real server: each field that it sends or reads, beside a client of bare frames."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from datetime import timedelta

import msgspec
import pytest

import tokenloom as tl
from tokenloom.bindings.ipc import frames

from adapters import save_adapter
from helpers import DEADLINE_S, tiny_model
from ipc_calls import Bare
from pooled_models import NORMALIZE, pooling, save_pooled, tiny_encoder
from routers import BUILT, WORKSPACE, build, needs_cargo, socket_path
from scripted import train_tokenizer
from selection import slow_except
from servers import serve

pytestmark = needs_cargo

VOCAB, EOS = 320, 319
LOG_PROBS = {"return_log_probs": True, "top_log_probs": 3, "return_prompt_log_probs": True}
BEAMS = {"beam_width": 3, "length_penalty": 1.5, "early_stopping": 2, "beam_search_diversity_rate": 0.5}
POOLING = {"dimensions": 5, "normalize": False, "token_type_ids": [0, 1, 1], "num_skipped_tokens": 1}
SAMPLING = {
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "temperature": 1.5,
    "seed": 2**64 - 1,
    "min_tokens": 2,
    "top_p_decay": 0.9,
    "top_p_min": 0.5,
    "top_p_reset_ids": 9,
    "no_repeat_ngram_size": 2,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "prompt_ignore_length": 1,
}
GENERATED = {
    "log probs": {"output": LOG_PROBS},
    "sampling": {"sampling": SAMPLING, "output": LOG_PROBS},
    "sequences": {"reply": "final", "sampling": {"top_k": 9, "seed": 1, "num_return_sequences": 3}},
    "results": {"reply": "results", "output": LOG_PROBS | {"exclude_input_from_output": True}},
    "incremental": {"reply": "results", "output": LOG_PROBS, "incremental": True},
    "all tokens": {"reply": "results", "return_all_generated_tokens": True},
    "beams": {"reply": "final", "sampling": BEAMS | {"num_return_sequences": 2}, "output": LOG_PROBS},
    "streamed beams": {"reply": "results", "sampling": BEAMS, "end_id": list(range(99))},
    "an end token": {"reply": "final", "end_id": list(range(VOCAB)), "output": LOG_PROBS},
    "words": {"embedding_bias": {8: 90.0, 9: 99.0}, "bad_words": [[9, 9]], "stop_words": [[8, 9]]},
    "a dense bias": {"embedding_bias": [0.0] * (VOCAB - 1) + [99.0]},
    "any JSON": {"guide": {"kind": "json"}},
    "a schema": {"guide": {"kind": "json_schema", "text": '{"const": "é"}'}},
    "a regex": {"guide": {"kind": "regex", "text": "[0-9]+"}},
    "a grammar": {"guide": {"kind": "ebnf_grammar", "text": 'start: "yes" | "no"'}},
    "an adapter": {"lora_task_id": 1, "output": LOG_PROBS},
    "a draft and metrics": {"reply": "final", "draft_tokens": [1, 2], "output": {"return_perf_metrics": True}},
    "scheduling": {"priority": 0.75, "allotted_time_ms": 1e6, "cache_salt_id": 2**64 - 1},
}
REFUSED = {
    "task_id=2": {"lora_task_id": 2},
    "unclosed group": {"guide": {"kind": "regex", "text": "("}},
    "external_draft_tokens_config": {"draft_tokens": [VOCAB]},
    "encoder_input_token_ids": {"encoder_input_token_ids": [1]},
    "no embeddings": {"reply": "final", "pooling": POOLING | {"use_activation": False}},
}
NAMED_PROCESSOR = {"logits_post_processor_name": "wug"}


class Clients:
    """Makes a call through the crate's example `relay`, and through bare frames."""

    def __init__(self, path, relay, bare):
        self.path, self._relay, self.bare = path, relay, bare

    def through_rust(self, call):
        print(json.dumps(call), file=self._relay.stdin, flush=True)
        return json.loads(self._relay.stdout.readline())

    def events(self, fields):
        """Returns a request's events from each client, without the id and what else varies between runs."""
        fields = {"input_token_ids": [5, 6, 7], "max_tokens": 5} | fields
        self.bare.enqueue(**fields)
        expected = [msgspec.convert(event, frames.FromServer) for event in self.bare.events()]
        (given,) = self.through_rust({fields.get("reply", "tokens"): [extended(fields)]})
        return [steady(as_frame(event)) for event in given], [steady(event) for event in expected]


@contextmanager
def clients_of(model, *options):
    build()
    with socket_path() as path, serve(model, "--ipc", path, *options, ports=()), closing(Bare(path)) as bare:
        command = ["timeout", str(DEADLINE_S), BUILT / "examples/relay", path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as relay:
            yield Clients(path, relay, bare)


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder, adapter = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("adapter")
    (model := tiny_model(vocab_size=VOCAB, eos_token_id=EOS)).save_pretrained(folder)
    train_tokenizer(["yes"]).save_pretrained(folder)
    save_adapter(model, adapter, 1, target_modules="all-linear")
    with clients_of(folder, "--tokenizer", folder, "--lora", f"pirate={adapter}", "--kv-events") as clients:
        yield clients


def extended(fields):
    """Returns a submission's fields as the crate's `ExtendedRequest` has them."""
    fields, sampling = dict(fields), fields.get("sampling", {})
    if beams := {name: sampling[name] for name in BEAMS if name in sampling}:
        fields["beams"] = beams
    if isinstance(fields.get("embedding_bias"), dict):
        fields["sparse_bias"] = fields.pop("embedding_bias")
    return fields | fields.get("output", {})


def as_frame(event):
    """Returns the frame for an event that the relay has printed."""
    if "Err" in event:
        return frames.Failed(0, **event["Err"])
    fields = {name: value for name, value in event["Ok"].items() if value != []}
    times = (fields.get("request_perf_metrics") or {}).get("timing_metrics", {})
    times |= {name: timedelta(seconds=x["secs"]) for name, x in times.items() if isinstance(x, dict)}
    return msgspec.convert(fields, frames.Token if "token" in fields else frames.Outcome, str_keys=True)


def steady(frame):
    """Returns a frame as JSON, in which the order of the likeliest tokens counts."""
    frame.id = 0
    if metrics := getattr(frame, "request_perf_metrics", None):
        frame.request_perf_metrics = metrics.speculative_decoding, bool(metrics.timing_metrics.last_token_time)
    return msgspec.json.encode(frame).decode()


def shape(value):
    return {name: shape(x) for name, x in value.items()} if isinstance(value, dict) else type(value)


def test_the_cases_have_every_field_that_the_protocol_takes():
    cases = [*GENERATED.values(), *REFUSED.values(), NAMED_PROCESSOR]

    def left_out(kind, maps):
        return set(kind.__struct_fields__).difference(*maps)

    assert left_out(frames.Submission, cases) == {"id", "input_token_ids", "max_tokens"}
    assert left_out(tl.PoolingConfig, (case.get("pooling", ()) for case in cases)) == set()
    assert left_out(tl.SamplingConfig, (case.get("sampling", ()) for case in cases)) == {"beam_width_array"}
    tensors = {"return_context_logits", "return_generation_logits", "return_encoder_output", "additional_model_outputs"}
    assert left_out(tl.OutputConfig, (case.get("output", ()) for case in cases)) == tensors


@pytest.mark.parametrize("name", slow_except(GENERATED, *GENERATED.keys() - {"any JSON", "a schema", "a grammar"}))
def test_a_request_gets_the_events_that_bare_frames_get(clients, name):
    given, expected = clients.events(GENERATED[name])
    assert given == expected and json.loads(given[-1])["is_final"]


@pytest.mark.parametrize("words", REFUSED)
def test_a_request_at_fault_fails_as_a_refusal(clients, words):
    given, expected = clients.events(REFUSED[words])
    (failed,) = map(json.loads, given)
    assert given == expected and failed["is_refusal"] and words in failed["message"]


def test_a_processor_is_named_to_the_server(clients):
    ((event,),) = clients.through_rust({"tokens": [{"input_token_ids": [5], "max_tokens": 1} | NAMED_PROCESSOR]})
    assert "wug" in event["Err"]["message"]


def test_all_of_the_greeting_and_the_stats_is_read(clients):
    info = clients.through_rust("info")
    assert set(info) == set(frames.Welcome.__struct_fields__) and info["adapters"] == {"pirate": 1}
    assert msgspec.convert(info, frames.Welcome) == msgspec.convert(clients.bare.hello, frames.Welcome)
    clients.events({})
    assert shape(clients.through_rust("stats")) == shape(clients.bare.call("stats")["stats"])


def test_the_crates_own_tests_of_a_server(clients):
    command = ["cargo", "test", "--locked", "--test", "live", "--", "--ignored"]
    environment = os.environ | {"TOKENLOOM_TEST_SOCKET": str(clients.path)}
    done = subprocess.run(command, cwd=WORKSPACE, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and " 0 passed" not in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_an_embedding_and_what_the_greeting_says_of_it(tmp_path):
    with clients_of(save_pooled(tmp_path, tiny_encoder(), pooling("mean"), NORMALIZE)) as clients:
        given, expected = clients.events({"reply": "final", "pooling": POOLING, "max_tokens": 1})
        assert given == expected and len(json.loads(given[0])["pooled_output"]) == 5
        info = clients.through_rust("info")
        assert (info["pooling"], info["can_generate"]) == (clients.bare.hello["pooling"], False)


def test_a_result_says_how_many_tokens_a_step_has_made(clients):
    fields = {"input_token_ids": [5, 6, 7], "max_tokens": 3, "reply": "final"}
    forced = {"embedding_bias": {9: 99.0}, "draft_tokens": [9, 9]}
    ((event,),) = clients.through_rust({"final": [extended(fields | forced)]})
    assert as_frame(event).avg_decoded_tokens_per_iter == 3
