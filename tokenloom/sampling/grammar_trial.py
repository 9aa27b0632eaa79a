"""A program that translates the guide on its standard input for llguidance, tries it, and prints it.

A hostile or merely huge guide can overflow the compiler's stack or keep it busy for minutes, and this way only a
throwaway process pays. It is run by its path, and imports nothing of Tokenloom, so that it starts at once.
"""

import json
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import llguidance
from llguidance import LLMatcher

MAX_CPU_S, MAX_BYTES = 5, 2**31
STACK_BYTES = 2**20  # less than any thread of the worker has
REFUSED = 3  # the exit status when the output is a message


def start(tokenizer: llguidance.LLTokenizer, grammar: str) -> LLMatcher:
    """Returns a matcher at the start of a grammar, or raises ValueError if llguidance cannot use the grammar."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        raise ValueError(matcher.get_error().replace("NoExtensionBias", "no text matches it"))
    return matcher


def _try(form: Any, text: str, json_style: Any) -> str:
    is_json = form == "json"
    grammar = LLMatcher.grammar_from_json_schema(text, json_style) if is_json else llguidance.grammar_from(form, text)
    start(llguidance.LLTokenizer("byte"), grammar)
    return grammar


def main() -> int:
    for kind, limit in (resource.RLIMIT_CPU, MAX_CPU_S), (resource.RLIMIT_DATA, MAX_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    os.nice(5)  # the running streams come first
    threading.stack_size(STACK_BYTES)
    outcome = ThreadPoolExecutor(1).submit(_try, *json.load(sys.stdin))
    json.dump(str(outcome.exception() or outcome.result()), sys.stdout)
    return REFUSED if outcome.exception() else 0


if __name__ == "__main__":
    sys.exit(main())
