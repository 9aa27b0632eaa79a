"""The TGI calls that the Python server and the Rust router must answer alike. They suit any model and tokenizer."""

import json
from typing import NamedTuple

MAX_SEQ_LEN = 96
PROMPT = "Le café 聪明 😊 means"
ADAPTER = "pirate ☠"
SAMPLED = {"do_sample": True, "seed": 1}
HOT = {"temperature": 50, "max_new_tokens": 40}  # so that any token may come, and with them bytes that are no text
PAIR = {
    "type": "object",
    "properties": {"z": {"const": 1}, "a": {"const": "é"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
PAIR_TEXT = '{"z": 1, "a": "é"}'


class Case(NamedTuple):
    """A call's body, and what is known of its answer beyond that both servers give the same."""

    body: dict | bytes
    text: str | None = None
    finish_reason: str | None = None
    fault: tuple[str, ...] = ()  # what its refusal must name; none if it is taken
    stream_fault: str | None = None  # what a refusal must name that only streams get


def body(inputs=PROMPT, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 6, "details": True} | parameters}


def guided(kind, value, **parameters):
    return body(grammar={"type": kind, "value": value}, **{"max_new_tokens": 40} | parameters)


def refused(name, value, **parameters):
    """Returns the case of a bad value, which the error must name beside its field."""
    return Case(body(**{name: value}, **parameters), fault=(name, json.dumps(value)))


def mistyped(name, value):
    return Case(body(**{name: value}), fault=(name,))


NULLS = dict.fromkeys(
    [
        *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty"),
        *("seed", "stop", "best_of", "truncate", "top_n_tokens", "return_full_text", "decoder_input_details"),
        *("watermark", "grammar", "adapter_id"),
    ]
)

PARAMETERS = {
    "greedy": Case(body()),
    "no details": Case(body(details=False)),
    "nulls are unset": Case(body(**NULLS)),
    "unknown keys are ignored": Case(body(wug=[1]) | {"wug": 1}),
    "a byte order mark": Case(b"\xef\xbb\xbf" + json.dumps(body()).encode()),
    "one token": Case(body(max_new_tokens=1), finish_reason="length"),
    "no max_new_tokens": Case(body(max_new_tokens=None)),
    "return_full_text": Case(body(return_full_text=True)),
    "return_full_text off": Case(body(return_full_text=False)),
    "do_sample": Case(body(**SAMPLED)),
    "seed 0": Case(body(do_sample=True, seed=0)),
    "the largest seed": Case(body(do_sample=True, seed=2**64 - 1)),
    "a seed without sampling": Case(body(seed=5)),
    "temperature": Case(body(temperature=0.7, seed=2)),
    "a temperature of 1 is greedy": Case(body(temperature=1, seed=2)),
    "a temperature samples despite do_sample": Case(body(temperature=2, do_sample=False, seed=2)),
    "a tiny temperature": Case(body(temperature=1e-30, seed=2, frequency_penalty=1)),
    "top_k": Case(body(top_k=3, seed=3)),
    "top_k past the vocabulary": Case(body(top_k=2**31 - 1, seed=3)),
    "top_p": Case(body(top_p=0.5, seed=4)),
    "repetition_penalty": Case(body(repetition_penalty=0.2, max_new_tokens=20)),
    "frequency_penalty": Case(body(frequency_penalty=-2, max_new_tokens=20)),
    "frequency_penalty when cold": Case(body(frequency_penalty=-1, temperature=0.3, seed=5, max_new_tokens=30)),
    "frequency_penalty when hot": Case(body(frequency_penalty=-2, temperature=3, top_k=9, seed=5, max_new_tokens=30)),
    "all sampling options": Case(
        body(temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.5, seed=6)
    ),
    "watermark off": Case(body(watermark=False)),
    "best_of 1 with a seed": Case(body(best_of=1, **SAMPLED)),
    "top_n_tokens 0": Case(body(top_n_tokens=0)),
    "top_n_tokens 5": Case(body(top_n_tokens=5, **SAMPLED)),
    "decoder_input_details": Case(
        body(decoder_input_details=True, details=None, top_n_tokens=1), stream_fault="decoder_input_details"
    ),
    "decoder_input_details of one token": Case(
        body(decoder_input_details=True, truncate=1), stream_fault="decoder_input_details"
    ),
    "truncate": Case(body(truncate=3, return_full_text=True)),
    "truncate past the prompt": Case(body(truncate=MAX_SEQ_LEN - 1)),
    "truncate a long prompt": Case(body("many wörds " * 2000, truncate=9)),
    "truncate to the longest prompt": Case(body("a b " * 200, truncate=MAX_SEQ_LEN - 1, max_new_tokens=1)),
}

TEXTS = {
    "a blank prompt": Case(body(" \n")),
    "a prompt with control characters": Case(body("a\r\nx-wug: 1\0\u2028", return_full_text=True)),
    "a prompt with special tokens": Case(
        body("a<|im_end|></s><|endoftext|>", decoder_input_details=True), stream_fault="decoder_input_details"
    ),
    "bytes that are no character": Case(body(seed=7, top_n_tokens=2, **HOT)),
    "more bytes that are no character": Case(body(seed=8, **HOT)),
    "no stops": Case(body(stop=[])),
    "four stops that never come": Case(body(stop=["\0a", "\0b", "\0c", "é" * 1000])),
    "a stop that is the replacement character": Case(body(stop=["\ufffd"], seed=7, **HOT)),
    "a stop": Case(guided("regex", "tea costs nine", stop=["a co"]), "tea co", "stop_sequence"),
    "the stop that ends first": Case(guided("regex", "tea costs nine", stop=["ea costs", "a c"]), "tea c"),
    "a stop of several bytes": Case(guided("regex", "café crème", stop=["é"]), "café", "stop_sequence"),
    "a stop that begins in the prompt": Case(guided("regex", "tea", stop=["meanst"]), "tea", "eos_token"),
    "a stop that is begun and not finished": Case(guided("regex", "tea", stop=["eat"]), "tea", "eos_token"),
    "the length comes before a stop": Case(guided("regex", "ab", stop=["a"], max_new_tokens=1), "a", "length"),
}

GRAMMARS = {
    "a regex": Case(guided("regex", "[0-9]{4}", top_n_tokens=5, **SAMPLED), finish_reason="eos_token"),
    "a regex keeps its first space": Case(guided("regex", " tea"), " tea", "eos_token"),
    "an empty regex": Case(guided("regex", ""), "", "eos_token"),
    "the length comes before the end token": Case(guided("regex", "", max_new_tokens=1), "", "length"),
}

# Only a tokenizer with a token for each byte can spell these.
BYTES = {
    "characters of several tokens": Case(guided("regex", "é🦜聪"), "é🦜聪", "eos_token"),
    "a character that the length cuts short": Case(guided("regex", "🦜", max_new_tokens=1), "", "length"),
    "a stop of several tokens": Case(guided("regex", "a🦜b", stop=["🦜"]), "a🦜", "stop_sequence"),
    "a schema keeps its order": Case(guided("json", PAIR), PAIR_TEXT, "eos_token"),
    "a schema in a string": Case(guided("json", json.dumps(PAIR)), PAIR_TEXT),
    "a json_object": Case(guided("json_object", PAIR), PAIR_TEXT),
    "a json_schema": Case(guided("json_schema", PAIR), PAIR_TEXT),
    "a json_schema in a wrapper": Case(guided("json_schema", {"name": "pair", "schema": PAIR}), PAIR_TEXT),
    "a json_schema in a string in a wrapper": Case(guided("json_schema", {"schema": json.dumps(PAIR)}), PAIR_TEXT),
}

ADAPTED = {
    "an adapter": Case(body(adapter_id=ADAPTER, top_n_tokens=1)),
    "an adapter and a grammar": Case(guided("regex", "[a-z]{5}", adapter_id=ADAPTER, **SAMPLED)),
}

BROKEN_RULES = {
    **{f"{name} {value}": refused(name, value) for name in ("temperature", "repetition_penalty") for value in (0, -1)},
    **{f"top_p {value}": refused("top_p", value) for value in (0, 1)},
    **{f"top_k {value}": refused("top_k", value) for value in (0, -1, 2**31)},
    **{f"frequency_penalty {value}": refused("frequency_penalty", value) for value in (-2.5, 2.5)},
    **{f"max_new_tokens {value}": refused("max_new_tokens", value) for value in (0, -1, MAX_SEQ_LEN, 2**63 - 1)},
    **{f"truncate {value}": refused("truncate", value) for value in (0, MAX_SEQ_LEN)},
    **{f"best_of {value}": refused("best_of", value, do_sample=True) for value in (0, 3)},
    **{f"top_n_tokens {value}": refused("top_n_tokens", value) for value in (-1, 6)},
    **{f"{name} past 32 bits": mistyped(name, 1e300) for name in ("temperature", "repetition_penalty")},
    "typical_p": refused("typical_p", 0.5),
    "watermark": refused("watermark", True),
    "best_of without sampling": Case(body(best_of=2), fault=("best_of", "sampling")),
    "best_of with a seed": Case(body(best_of=2, **SAMPLED), fault=("best_of", "seed")),
    "five stops": Case(body(stop=list("abcde")), fault=("stop", "5")),
    "an empty stop": Case(body(stop=["a", ""]), fault=("stop",)),
    "a long stop": Case(body(stop=["é" * 1001]), fault=("stop", "1001")),
    "empty inputs": Case(body(""), fault=("inputs",)),
    "long inputs": Case(body("a b " * MAX_SEQ_LEN), fault=("inputs",)),
    "far too long inputs": Case(body("a b " * 9000), fault=("inputs",)),
    **{
        f"the adapter {name!r}": Case(body(adapter_id=name), fault=("adapter_id", repr(name)))
        for name in ("wug", "", "1", "../adapter")
    },
    "a regex that does not compile": Case(guided("regex", "("), fault=("grammar", "unclosed group")),
    "a regex that is an object": Case(guided("regex", {}), fault=("grammar",)),
    "a schema that does not compile": Case(guided("json", {"type": "wug"}), fault=("grammar", "wug")),
    "a schema that is no JSON": Case(guided("json", "{"), fault=("grammar",)),
    "a schema that is a number": Case(guided("json", 7), fault=("grammar", "7")),
    "a null schema": Case(guided("json", None), fault=("grammar",)),
    "a null schema in a wrapper": Case(guided("json_schema", {"schema": None}), fault=("grammar",)),
    "a grammar past its limit": Case(guided("regex", "a" * (2**18 + 1)), fault=("grammar", str(2**18))),
}

UNREADABLE = {
    **{f"seed {value}": mistyped("seed", value) for value in (-1, 2**64)},
    "a count that is a fraction": mistyped("max_new_tokens", 1.5),
    "a count past 64 bits": mistyped("top_k", 2**63),
    "a number that is a string": mistyped("temperature", "1"),
    "a flag that is a number": mistyped("do_sample", 1),
    "a stop that is no list": mistyped("stop", "a"),
    "an adapter that is a number": mistyped("adapter_id", 1),
    "an unknown kind of grammar": Case(guided("yacc", "a"), fault=("grammar", "yacc")),
    "a grammar without a value": mistyped("grammar", {"type": "regex"}),
    "no inputs": Case({"parameters": {}}, fault=("inputs",)),
    "inputs that are a list": Case(body(["a"]), fault=("inputs",)),
    "null parameters": Case({"inputs": "a", "parameters": None}, fault=("parameters",)),
    "half a surrogate pair": Case(body("\ud83d"), fault=("JSON",)),
    "a body that is a list": Case(b'["a"]', fault=("object",)),
    "an empty body": Case(b"", fault=("JSON",)),
    "a body that is cut short": Case(b'{"inputs": "a"', fault=("JSON",)),
    "a body that is no UTF-8": Case(b'{"inputs": "\xff"}', fault=("JSON",)),
    "NaN": Case(body(temperature=float("nan")), fault=("JSON",)),
}

CASES = PARAMETERS | TEXTS | GRAMMARS | BYTES | ADAPTED | BROKEN_RULES | UNREADABLE
