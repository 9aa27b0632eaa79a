"""The Python server and the Rust router, in front of one executor, give the same answers to TGI's calls."""

import json
import re
from contextlib import ExitStack
from typing import Any, NamedTuple

import pytest
import requests
import tokenizers
import transformers

from adapters import save_adapter
from helpers import DEADLINE_S, tiny_model, wait_until
from routers import needs_cargo, router_on, socket_path
from scripted import train_tokenizer
from selection import slow_except
from servers import START_S, serve, tokenizer
from tgi_cases import ADAPTED, ADAPTER, BYTES, CASES, HOT, MAX_SEQ_LEN, PROMPT, UNREADABLE, body, guided

pytestmark = needs_cargo

TIMES = "x-total-time", "x-validation-time", "x-queue-time", "x-inference-time", "x-time-per-token", "x-compute-time"
QUICK_GRAMMARS = "a stop", "a json_schema in a wrapper", "characters of several tokens", "a null schema in a wrapper"
WORDS = ["tea", "costs", "nine", "means", "many", "words", "café"]


def byte_level():
    """Returns a model with GPT-2's kind of tokenizer, and with more ids than that has tokens."""
    small = train_tokenizer([" ".join(WORDS)])
    return tiny_model(vocab_size=len(small) + 9, eos_token_id=small.eos_token_id), small


def byte_fallback():
    """Returns a model with Llama 2's kind of tokenizer, and a second end token that is not special."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzé"]
    pieces += [space + word for word in WORDS for space in ("", "▁")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], 0, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    small = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return tiny_model(vocab_size=len(small), eos_token_id=[2, pieces.index("▁words")]), small


def gpt2():
    return tiny_model("gpt2", vocab_size=50257, eos_token_id=50256), tokenizer()


def t5():
    return tiny_model("t5", vocab_size=32128, eos_token_id=1), tokenizer("google-t5/t5-small")


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]  # the media type, and those of TGI that are no times
    content: Any  # the JSON, or a list of that of each event
    times: dict[str, str]

    @property
    def error(self):
        return self.content[-1] if isinstance(self.content, list) else self.content


class Servers:
    """Calls the Python server and the router."""

    def __init__(self, urls, session, tokenizer, adapter_path):
        self.urls, self._session, self.tokenizer, self.adapter_path = urls, session, tokenizer, adapter_path
        self.has_encoder = adapter_path is None

    def each(self, route, body=None):
        """Returns the answer of each server to a body, or to a GET."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        return [read(self._session.request(method, url + route, data=data, timeout=DEADLINE_S)) for url in self.urls]

    def same(self, route, body=None):
        """Returns the answer that both servers give, but for their times."""
        python, router = self.each(route, body)
        assert router.content == python.content
        assert (router[:2], router.times.keys()) == (python[:2], python.times.keys())
        return python

    def refusal(self, route, body, *named):
        """Returns the status under which both servers refuse a body, with an error that has these words."""
        python, router = self.each(route, body)
        assert router[:2] == python[:2]
        for error in python.error, router.error:
            assert error.get("error_type") == "validation" and all(x in error["error"] for x in named), error
        return python.status


def read(response):
    headers = {name.lower(): value for name, value in response.headers.items() if name.lower().startswith("x-")}
    headers.pop("x-request-id", None)  # no header of TGI's, and only the Python server has it
    headers["type"] = response.headers.get("content-type", "").partition(";")[0]
    if headers["type"] == "text/event-stream":
        content = [json.loads(data) for data in re.findall(rb"(?m)^data: ?(.*)$", response.content)]
    else:
        content = response.json() if response.content else None
    times = {name: headers.pop(name) for name in TIMES if name in headers}
    return Answer(response.status_code, headers, content, times)


@pytest.fixture(
    scope="module", params=slow_except([byte_level, byte_fallback, gpt2, t5], byte_level), ids=lambda x: x.__name__
)
def servers(request, tmp_path_factory):
    folder, (model, its_tokenizer) = tmp_path_factory.mktemp("model"), request.param()
    model.save_pretrained(folder)
    its_tokenizer.save_pretrained(folder)
    options, adapter_path = ["--tokenizer", folder, "--max-seq-len", MAX_SEQ_LEN], None
    if not model.config.is_encoder_decoder:
        save_adapter(model, adapter_path := tmp_path_factory.mktemp("adapter"), 1, target_modules="all-linear")
        options += ["--lora", f"{ADAPTER}={adapter_path}"]
    with ExitStack() as exits:
        path = exits.enter_context(socket_path())
        python = exits.enter_context(serve(folder, "--ipc", path, *options))
        urls, session = (python.url, exits.enter_context(router_on(path))), exits.enter_context(requests.Session())
        session.trust_env = False  # reading the environment for proxies takes longer than most calls
        both = Servers(urls, session, its_tokenizer, adapter_path)
        wait_until(lambda: {each.status for each in both.each("/health")} == {200}, START_S)
        yield both


on_one_model = pytest.mark.parametrize("servers", [byte_level], indirect=True)


def names(*, are_refused):
    """Returns the names of the cases. Compiling a grammar takes a process, so only a few with one are quick."""
    cases = {name: case for name, case in CASES.items() if bool(case.fault) == are_refused}
    quick = [name for name, case in cases.items() if name in QUICK_GRAMMARS or "grammar" not in str(case.body)]
    return slow_except(cases, *quick)


def streamed(body):
    return body | {"stream": True} if isinstance(body, dict) else body.replace(b"{", b'{"stream": true,', 1)


@pytest.mark.parametrize("name", names(are_refused=False))
def test_both_give_the_same_reply_and_events(servers, name):
    if servers.has_encoder and name in ADAPTED | BYTES:
        pytest.skip("T5 takes no adapters, and has no tokens for bytes")
    case = CASES[name]
    whole = servers.same("/generate", case.body)
    reply, details = whole.content, whole.content.get("details")
    assert whole.status == 200, reply
    assert case.text in (None, reply["generated_text"])
    assert case.finish_reason is None or case.finish_reason == details["finish_reason"]
    if case.stream_fault:
        assert servers.refusal("/generate_stream", case.body, case.stream_fault) == 200
        return
    events = servers.same("/generate_stream", case.body).content
    assert [event["generated_text"] for event in events] == [None] * (len(events) - 1) + [reply["generated_text"]]
    if details:
        assert [event["token"] for event in events] == details["tokens"]
        assert events[-1]["details"].items() < details.items()


@pytest.mark.parametrize("name", names(are_refused=True))
@on_one_model
def test_both_refuse_by_name(servers, name):
    case = CASES[name]
    assert servers.refusal("/generate", case.body, *case.fault) == 422
    assert servers.refusal("/generate_stream", case.body, *case.fault) == 200
    assert servers.refusal("/", streamed(case.body), *case.fault) == (422 if name in UNREADABLE else 200)


@pytest.mark.parametrize("return_full_text", [None, False, True])
def test_the_root_echoes_a_decoders_input_unless_told(servers, return_full_text):
    sent, text = body(return_full_text=return_full_text), servers.same("/generate", body()).content["generated_text"]
    expected = PROMPT * (not servers.has_encoder if return_full_text is None else return_full_text) + text
    assert [reply["generated_text"] for reply in servers.same("/", sent).content] == [expected]
    assert servers.same("/", streamed(sent)).content[-1]["generated_text"] == expected


def test_a_stop_inside_a_token_ends_the_text_there(servers):
    details = servers.same("/generate", guided("regex", "tea costs nine", stop=["a co"])).content["details"]
    last = details["tokens"][-1]
    assert (last["text"], servers.tokenizer.decode(last["id"]).strip()) == (" co", "costs")


@pytest.mark.slow
def test_random_tokens_and_bytes_make_the_same_text(servers):
    replies = [servers.same("/generate", body(seed=seed, **HOT)).content for seed in range(15)]
    assert len({reply["generated_text"] for reply in replies}) > 10


def test_a_drawn_seed_gives_the_same_reply_on_the_other_server(servers):
    for answer in servers.each("/generate", body(temperature=1.5)):
        again = servers.same("/generate", body(temperature=1.5, seed=answer.content["details"]["seed"]))
        assert again.content == answer.content


@pytest.mark.slow
@on_one_model
def test_a_body_without_parameters_samples(servers):
    for texts in zip(*(servers.each("/generate", {"inputs": PROMPT}) for _ in range(3)), strict=True):
        assert len({answer.content["generated_text"] for answer in texts}) > 1


def test_best_of_gives_the_likelier_of_two_sequences_that_their_seeds_give_again(servers):
    options = {"temperature": 1.5, "top_n_tokens": 1, "decoder_input_details": True, "return_full_text": True}
    for answer in servers.each("/generate", body(best_of=2, **options)):
        best = answer.content["details"]
        (other,) = best.pop("best_of_sequences")
        for text, details in (answer.content["generated_text"], best), (other.pop("generated_text"), other):
            alone = servers.same("/generate", body(seed=details["seed"], **options)).content
            assert alone == {"generated_text": text, "details": details}
        means = [sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in (best, other)]
        assert means[0] >= means[1] and best["seed"] != other["seed"]
        assert answer.headers["x-generated-tokens"] == str(best["generated_tokens"])
    assert servers.refusal("/generate_stream", body(best_of=2, do_sample=True), "best_of", "streaming") == 200


@pytest.mark.slow
def test_an_output_may_fill_the_models_length_and_no_more(servers):
    room = MAX_SEQ_LEN - (1 if servers.has_encoder else 90)
    sent = {"inputs": "a b " * 99, "truncate": 90, "grammar": {"type": "regex", "value": "[ab]{9999}"}}
    for max_new_tokens in room, None:
        details = servers.same("/generate", body(max_new_tokens=max_new_tokens, **sent)).content["details"]
        assert (details["generated_tokens"], details["finish_reason"]) == (room, "length")
    assert servers.refusal("/generate", body(max_new_tokens=room + 1, **sent), "max_new_tokens") == 422


def test_only_an_encoders_input_may_fill_the_models_length(servers):
    texts = ("7" * count + " 7" * 9 for count in range(1000))
    inputs = next(text for text in texts if len(servers.tokenizer.encode(text)) == MAX_SEQ_LEN)
    statuses = {answer.status for answer in servers.each("/generate", body(inputs, max_new_tokens=1))}
    assert statuses == {200 if servers.has_encoder else 422}


def test_the_prefill_is_the_decoders_input(servers):
    prefill = servers.same("/generate", body(decoder_input_details=True)).content["details"]["prefill"]
    assert [token["id"] for token in prefill] == ([0] if servers.has_encoder else servers.tokenizer.encode(PROMPT))
    assert [token["logprob"] is None for token in prefill] == [True] + [False] * (len(prefill) - 1)


def test_an_adapter_goes_by_its_name_and_never_by_its_path(servers):
    if servers.has_encoder:
        pytest.skip("T5 takes no adapters")
    assert servers.same("/generate", body(adapter_id=ADAPTER)).content != servers.same("/generate", body()).content
    assert servers.refusal("/generate", body(adapter_id=str(servers.adapter_path)), "adapter_id") == 422


@pytest.mark.parametrize("route", ["/generate", "/"])
def test_a_reply_has_its_token_counts_and_times_in_headers(servers, route):
    for answer in servers.each(route, body(truncate=4, max_new_tokens=3, details=False)):
        assert answer.headers == {
            "type": "application/json",
            "x-compute-type": "cpu",
            "x-compute-characters": str(len(PROMPT)),
            "x-prompt-tokens": "4",
            "x-generated-tokens": "3",
        }
        total, validation, queue, inference, per_token = (int(answer.times[name]) for name in TIMES[:-1])
        assert 0 <= total - (validation + queue + inference) <= 3 and per_token == inference // 3
        assert 0 < float(answer.times["x-compute-time"]) == pytest.approx(total / 1000, abs=0.0011)


@pytest.mark.parametrize("route", ["/generate_stream", "/"])
def test_a_stream_has_its_size_in_headers_and_is_not_buffered(servers, route):
    assert servers.same(route, streamed(body())).headers == {
        "type": "text/event-stream",
        "x-compute-type": "cpu",
        "x-compute-characters": str(len(PROMPT)),
        "x-accel-buffering": "no",
    }


@pytest.mark.parametrize(
    "text", ["é 🦜 ok", "", " a  b\n", "聪明<|im_end|></s>e\u0301ﬁ", "wörds " * 200], ids=lambda text: ascii(text[:9])
)
def test_tokenize_gives_byte_offsets_and_the_text_between_them(servers, text):
    tokens = servers.same("/tokenize", {"inputs": text}).content
    encoded = servers.tokenizer(text, return_offsets_mapping=True)
    assert tokens == [
        {"id": x, "text": text[a:b], "start": len(text[:a].encode()), "stop": len(text[:b].encode())}
        for x, (a, b) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]


@pytest.mark.slow
@on_one_model
def test_tokenize_refuses_a_text_past_its_limit(servers):
    assert servers.refusal("/tokenize", {"inputs": "1 " * 70_000}, "inputs", str(2**17)) == 422


def test_info_has_tgis_fields(servers):
    python, router = (answer.content for answer in servers.each("/info"))
    own = {"max_concurrent_requests", "validation_workers", "max_client_batch_size"}
    for info in python, router:
        assert all(info.pop(name) > 0 for name in own) and info.pop("router").startswith("tokenloom")
        assert info.pop("version")
    assert router == python
    assert python == {
        "model_id": python["model_id"],
        "model_sha": None,
        "model_pipeline_tag": "text2text-generation" if servers.has_encoder else "text-generation",
        "max_best_of": 2,
        "max_stop_sequences": 4,
        "max_input_tokens": MAX_SEQ_LEN - 1,
        "max_total_tokens": MAX_SEQ_LEN,
        "sha": None,
        "docker_label": None,
    }


@pytest.mark.parametrize("route", ["/", "/health", "/ping"])
def test_the_probes_pass(servers, route):
    assert servers.same(route).status == 200
