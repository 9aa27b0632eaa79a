"""`tokenloom serve --dynamo` behind Dynamo's real frontend."""

import json
import random
from contextlib import closing

import pytest

import tokenloom as tl

from adapters import save_adapter
from dynamo_fleet import HOST, Fleet, metric
from helpers import DEADLINE_S, ENDLESS, ranks_under, tiny_model, wait_until
from jobs import MPICH

pytestmark = pytest.mark.slow

EOS = 50256
FEW_WORDS = list(range(1000, 1040))  # among so few, penalties decide most draws
SEEDED = {"seed": 7, "temperature": 0.75, "top_k": 30, "top_p": 0.9375, "min_p": 2**-7, "repetition_penalty": 1.25}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.25}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    model = tiny_model(vocab_size=50304, eos_token_id=EOS)
    return save_adapter(model, tmp_path_factory.mktemp("adapter"), 1, target_modules="all-linear").config


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, wordy, adapter):
    options = "--lora", f"pirate={adapter.path}", "--kv-cache-tokens", 2 * ENDLESS, "--drain-seconds", 2 * DEADLINE_S
    with Fleet(tmp_path_factory.mktemp("dynamo"), wordy, wordy, *options) as fleet:
        fleet.workers(2)
        wait_until(lambda: fleet.post(model="pirate").ok)
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.workers(1)
    return shared_fleet


@pytest.fixture(scope="module")
def llm(wordy):
    with tl.LLM(wordy) as llm:
        yield llm


def new_prompt(seed):
    return random.Random(seed).choices(range(EOS), k=200)


def worker_id(reply):
    return reply["nvext"]["worker_id"]["decode_worker_id"]


def hit_rate(reply):
    """Returns the share of the prompt that the router expected its worker to have."""
    return reply["nvext"]["timing"]["kv_hit_rate"]


def text_of(chunks):
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def test_nothing_listens_beyond_loopback(fleet):
    assert fleet.listening_hosts() == {HOST}


def test_a_repeated_prefix_goes_to_the_worker_that_holds_it(fleet):
    holders = dict(enumerate(fleet.workers(2) * 4))
    for seed, worker in holders.items():
        assert hit_rate(fleet.complete(prompt=new_prompt(seed), on=worker)) == 0
        wait_until(lambda seed=seed, worker=worker: hit_rate(fleet.complete(prompt=new_prompt(seed), on=worker)) > 0.9)
    for seed, worker in holders.items():
        reply = fleet.complete(prompt=new_prompt(seed)[:160] + new_prompt(100 + seed)[:32])
        assert (worker_id(reply), hit_rate(reply)) == (worker.id, pytest.approx(160 / 192))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 160


def test_the_router_tells_adapters_and_salts_apart(fleet):
    worker, prompt = fleet.workers(1)[0], new_prompt(20)
    salt = {"nvext": {"cache_salt": "tenant"}}
    for scope in salt, {"model": "pirate"}, {}, salt | {"model": "pirate"}, {"nvext": {"cache_salt": "another"}}:
        assert hit_rate(fleet.complete(prompt=prompt, on=worker, **scope)) == 0, scope
        wait_until(lambda scope=scope: hit_rate(fleet.complete(prompt=prompt, on=worker, **scope)) > 0.9)


def test_the_router_forgets_the_blocks_of_a_rank_that_has_died(fleet):
    worker, prompt, later = fleet.workers(1)[0], new_prompt(30), new_prompt(31)
    wait_until(lambda: hit_rate(fleet.complete(prompt=prompt, on=worker)) > 0.9)
    ranks_under(worker.process.pid)[0].kill()
    wait_until(lambda: hit_rate(fleet.complete(prompt=later, on=worker)) > 0.9)  # events keep their order
    assert hit_rate(fleet.complete(prompt=prompt, on=worker)) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        SEEDED | PENALTIES | {"allowed_token_ids": FEW_WORDS},
        SEEDED | {"n": 3},
        SEEDED | {"n": 3, "allowed_token_ids": [EOS, 1000, 1001, 1002]},
        SEEDED | {"allowed_token_ids": [EOS, 1000], "min_tokens": 9},
        SEEDED | {"allowed_token_ids": [EOS, 1000], "ignore_eos": True},
        SEEDED | {"allowed_token_ids": FEW_WORDS[:5], "stop_token_ids": FEW_WORDS[:1]},
        SEEDED | {"allowed_token_ids": FEW_WORDS[:5], "stop": ["ale"]},
        SEEDED | {"allowed_token_ids": FEW_WORDS[:9], "stop": ["ale"], "n": 3},
        SEEDED | {"guided_regex": "[0-9]{3}-[a-z]{2}"},
        SEEDED | {"guided_choice": ["north", "south"]},
        SEEDED | {"guided_json": {"enum": [None, [1, 2]], "default": None}},
        SEEDED | {"guided_grammar": 'start: "yes" | "no"'},
    ],
    ids=lambda fields: ",".join(sorted(fields.keys() - SEEDED.keys())) or "greedy",
)
def test_a_completion_is_that_of_the_python_api(fleet, llm, fields):
    expected = llm.generate("Once upon a time", tl.SamplingParams(max_tokens=24, **fields)).outputs
    choices = fleet.complete(prompt="Once upon a time", max_tokens=24, **fields)["choices"]
    choices.sort(key=lambda choice: choice["index"])
    assert [(x["text"], x["finish_reason"]) for x in choices] == [(x.text, x.finish_reason) for x in expected]


def test_an_adapter_is_a_model_of_its_own(fleet, llm, adapter):
    params = tl.SamplingParams(max_tokens=12, **SEEDED)
    plain, adapted = (llm.generate("Hi", params, lora_request=lora).outputs[0].text for lora in (None, adapter))
    assert fleet.complete(model="pirate", max_tokens=12, **SEEDED)["choices"][0]["text"] == adapted != plain


def test_log_probs_of_the_output_and_of_the_prompt(fleet, llm):
    expected = llm.generate("Once upon a time", tl.SamplingParams(3, temperature=0, logprobs=2, prompt_logprobs=1))
    asked = {"logprobs": 2, "prompt_logprobs": 1, "nvext": {"extra_fields": ["prompt_logprobs"]}}
    reply = fleet.complete(prompt="Once upon a time", max_tokens=3, temperature=0, **asked)
    tops = reply["choices"][0]["logprobs"]["top_logprobs"]
    assert [sorted(top.values()) for top in tops] == [
        sorted(each.logprob for each in top.values()) for top in expected.outputs[0].logprobs
    ]
    assert [top and {int(i): x["logprob"] for i, x in top.items()} for top in reply["nvext"]["prompt_logprobs"]] == [
        top and {i: x.logprob for i, x in top.items()} for top in expected.prompt_logprobs
    ]


def test_a_chat_with_a_schema(fleet):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    reply = fleet.complete(
        "chat/completions",
        messages=[{"role": "user", "content": "Well?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        max_tokens=40,
        logprobs=True,
        top_logprobs=1,
    )
    (choice,) = reply["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"ok"} and choice["finish_reason"] == "stop"
    assert "".join(each["token"] for each in choice["logprobs"]["content"]).startswith(choice["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"best_of": 3}, "best_of=3"),
        ({"nvext": {"max_thinking_tokens": 5}}, "max_thinking_tokens"),
        ({"logprobs": 1, "logprob_token_ids": [3]}, "logprob_token_ids"),
        ({"prompt_embeds": "A" * 400}, "prompt_embeds"),
        ({"guided_json": {}, "guided_whitespace_pattern": " "}, "whitespace_pattern"),
        ({"guided_regex": "("}, "unclosed group"),
        ({"allowed_token_ids": [99_999]}, "allowed_token_ids"),
    ],
)
def test_a_refusal_reaches_the_client_with_its_reason(fleet, fields, words):
    response = fleet.post(**fields)
    assert response.status_code == 400 and words in response.json()["message"]
    assert words in next(fleet.stream(**fields))["error"]["message"]


def test_a_client_that_leaves_cancels_its_request(fleet):
    worker = fleet.workers(1)[0]
    with closing(fleet.stream(on=worker, max_tokens=ENDLESS, ignore_eos=True)) as chunks:
        next(chunks)
        wait_until(lambda: worker.cache_usage > 0)
    wait_until(lambda: worker.cache_usage == 0, timeout_s=10)


def assert_a_stream_outlives(fleet, worker, disturb):
    """Has `disturb` end the worker in the middle of a stream that depends on all that a migration could change."""
    fleet.workers(2)
    fields = SEEDED | PENALTIES | {"prompt": new_prompt(disturb.__name__), "max_tokens": 1500, "min_tokens": 1200}
    fields |= {"allowed_token_ids": [EOS, *FEW_WORDS], "bad_words_token_ids": [[1000, 1001], [1002]]}
    undisturbed = list(fleet.stream(on=worker, **fields))  # which also draws the next one there
    num_migrations = metric(fleet.port, "dynamo_frontend_model_migration_total")

    chunks = fleet.stream(**fields)
    before = [next(chunks) for _ in range(20)]
    assert worker_id(before[0]) == worker.id
    disturb()
    migrated = [*before, *chunks]
    worker.process.wait(DEADLINE_S)

    assert metric(fleet.port, "dynamo_frontend_model_migration_total") > num_migrations
    assert text_of(migrated) == text_of(undisturbed)
    for count in "prompt_tokens", "completion_tokens", "total_tokens":  # how many were cached depends on the worker
        assert migrated[-1]["usage"][count] == undisturbed[-1]["usage"][count]
    assert migrated[-2]["choices"][0]["finish_reason"] == "stop"


def test_a_seeded_stream_whose_worker_is_killed_ends_with_the_text_of_an_undisturbed_one(fleet):
    worker = fleet.workers(2)[0]
    assert_a_stream_outlives(fleet, worker, worker.process.kill)


def test_a_worker_whose_rank_is_lost_for_good_hands_on_its_stream_and_fails(fleet):
    def kill_rank():
        ranks_under(worker.process.pid)[0].kill()

    assert_a_stream_outlives(fleet, worker := fleet.start_worker("--max-restarts", 0), kill_rank)
    assert worker.process.returncode == 1 and "max_restarts=0 is spent" in worker.log.read_text()


def test_a_stream_that_outlasts_the_drain_is_handed_on(fleet):
    worker = fleet.start_worker("--drain-seconds", 0)
    assert_a_stream_outlives(fleet, worker, worker.process.terminate)
    assert worker.process.returncode == 0


def test_sigterm_lets_an_open_stream_end(fleet):
    worker = fleet.workers(1)[0]
    chunks = fleet.stream(on=worker, max_tokens=1500, ignore_eos=True)
    next(chunks)
    worker.process.terminate()
    assert list(chunks)[-1]["usage"]["completion_tokens"] == 1500
    assert worker.process.wait(DEADLINE_S) == 0
    assert "Traceback" not in worker.log.read_text().partition("Finishing")[2]


def test_a_launched_worker_drains_although_every_rank_gets_the_signal(fleet):
    worker = fleet.start_worker("--pp", 2, launcher=[*MPICH, "-n", 2])
    fleet.workers(1)
    chunks = fleet.stream(on=worker, max_tokens=500, ignore_eos=True)
    next(chunks)
    worker.process.terminate()
    assert list(chunks)[-1]["usage"]["completion_tokens"] == 500
    assert worker.process.wait(DEADLINE_S) == 0
