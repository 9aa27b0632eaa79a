"""A program that translates the guide on its standard input for llguidance, tries it, and prints it.

A hostile or merely huge guide can overflow the compiler's stack or keep it busy for minutes, and this way only a
throwaway process pays. It is run by its path, and imports nothing of Tokenloom, so that it starts at once.

The guide of a chat is composed (`text/chat/lark.py`): it is JSON with a `frame` in Lark, which refers to `parts`. Each
part is a guide of its own, with a label for its errors, or a fallback that takes its place if it is invalid.
"""

import json
import os
import random
import re
import resource
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import llguidance
from llguidance import LLMatcher

MAX_CPU_S, MAX_BYTES = 5, 2**31
STACK_BYTES = 2**20  # less than any thread of the worker has
REFUSED = 3  # the exit status when the output is a message
NUM_WALKS, WALK_CHOICES, MAX_WALKING_S = 16, 64, 0.5

BYTES = llguidance.LLTokenizer("byte")
TOKEN_IDS, SOME_SPECIAL_TOKEN = re.compile(r"<\[[\d,]+\]>"), "<[256]>"  # `BYTES` lacks the model's ids
SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"


def start(tokenizer: llguidance.LLTokenizer, grammar: str) -> LLMatcher:
    """Returns a matcher at the start of a grammar, or raises ValueError if llguidance cannot use the grammar."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        raise ValueError(matcher.get_error().replace("NoExtensionBias", "no text matches it"))
    return matcher


def translate_and_try(form: str, text: str, json_style: dict[str, Any], missing_bytes: list[int]) -> str:
    grammar = _compose(json_style, **json.loads(text)) if form == "composed" else _translate(form, text, json_style)
    matcher = start(BYTES, TOKEN_IDS.sub(SOME_SPECIAL_TOKEN, grammar))
    if missing_bytes:
        _look_for_dead_ends(matcher, set(missing_bytes))
    return grammar


def _translate(form: Any, text: str, json_style: Any) -> str:
    if form != "json":
        return llguidance.grammar_from(form, text)
    grammar = LLMatcher.grammar_from_json_schema(text, json_style)
    # An unknown format is only an annotation. A lenient schema also lets through what a pattern would have refused.
    optional = ("format", "pattern") if json_style.get("lenient") else ("format",)
    if any(f'"{keyword}"' in text for keyword in optional):
        grammar = json.dumps(_without(json.loads(grammar), lambda key, x: key in optional and not _is_known(key, x)))
    return grammar


def _without(schema: Any, is_dropped: Callable[[str, str], bool]) -> Any:
    """Returns a schema without some of the keywords whose value is a text, at any depth."""
    if isinstance(schema, list):
        return [_without(each, is_dropped) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _without(each, is_dropped) for name, each in value.items()}
        elif not (isinstance(value, str) and is_dropped(key, value)):
            kept[key] = value if key in ("const", "enum") else _without(value, is_dropped)
    return kept


@cache
def _is_known(keyword: str, value: str) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", keyword: value}))


def _compose(json_style: dict[str, Any], frame: str, parts: dict[str, dict[str, Any]]) -> str:
    """Returns one grammar of a frame and its parts. Each part is first tried alone, so that an error can name it."""
    grammars = [{"lark_grammar": frame}]
    for name, part in parts.items():
        style = json_style | part["json_style"]
        try:
            grammar = _translate(part["form"], part["text"], style)
            start(BYTES, TOKEN_IDS.sub(SOME_SPECIAL_TOKEN, grammar))
        except ValueError as error:
            if part["fallback"] is None:
                raise ValueError(f"{part['label']}: {error}") from None
            grammar = _translate(part["form"], part["fallback"], style)
        (own,) = json.loads(grammar)["grammars"] if part["form"] != "ebnf" else [{"lark_grammar": grammar}]
        grammars.append(own | {"name": name})
    return json.dumps({"grammars": grammars})


def _look_for_dead_ends(first: LLMatcher, missing_bytes: set[int]) -> None:
    """Walks through a grammar at random, and raises where it can go on only with a byte that no token has."""
    choose, deadline_s = random.Random(0).choice, time.process_time() + MAX_WALKING_S
    for _ in range(NUM_WALKS):
        matcher, num_choices = first.deep_copy(), 0
        while num_choices < WALK_CHOICES and not matcher.is_stopped() and time.process_time() < deadline_s:
            allowed = {token for token, bias in enumerate(matcher.compute_logit_bias()) if bias} - {BYTES.eos_token}
            if not (writable := sorted(allowed - missing_bytes)):
                if allowed and not matcher.is_accepting():
                    raise ValueError(f"it needs the byte {min(allowed):#04x}, which no token of this model has")
                break
            matcher.consume_token(choose(writable))
            num_choices += len(writable) > 1


def main() -> int:
    for kind, limit in (resource.RLIMIT_CPU, MAX_CPU_S), (resource.RLIMIT_DATA, MAX_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    os.nice(5)  # the running streams come first
    threading.stack_size(STACK_BYTES)
    outcome = ThreadPoolExecutor(1).submit(translate_and_try, *json.load(sys.stdin))
    json.dump(str(outcome.exception() or outcome.result()), sys.stdout)
    return REFUSED if outcome.exception() else 0


if __name__ == "__main__":
    sys.exit(main())
