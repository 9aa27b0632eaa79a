"""Guided decoding, on llguidance: compiles a guide, and says which tokens may follow."""

import json
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import RequestError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import JSON_STYLE, Guide
from tokenloom.sampling import grammar_trial

FORMS = {GuideType.REGEX: "regex", GuideType.EBNF_GRAMMAR: "ebnf"}
TRIAL_DEADLINE_S = 60
MAX_MASK_THREADS = 8


@dataclass(frozen=True)
class Cursor:
    """A place in a grammar. It is a function of the tokens so far, so a resumed sequence finds it again."""

    matcher: LLMatcher
    tokenizer: LLTokenizer

    def fork(self) -> Self:
        return replace(self, matcher=self.matcher.deep_copy())

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)


def allowed_tokens(rows: list[tuple[Cursor, frozenset[int]]], num_threads: int) -> NDArray[np.uint8]:
    """Returns a mask for each row, with a bit for each token, the lowest first.

    A row is a cursor and its end ids, which are allowed only where the grammar may end.
    """
    tokenizer = rows[0][0].tokenizer
    words, own_end_ids = allocate_token_bitmask(len(rows), tokenizer.vocab_size), tokenizer.eos_tokens
    matchers = [(cursor.matcher, i) for i, (cursor, _) in enumerate(rows)]
    fill_next_token_bitmask_par(_mask_threads(num_threads), matchers, words)
    masks = words.view(np.uint8)
    for i, (cursor, end_ids) in enumerate(rows):
        mask = masks[i].data
        for token in *own_end_ids, *end_ids:
            mask[token >> 3] &= ~(1 << (token & 7))
        if cursor.matcher.is_accepting() and not cursor.matcher.is_error():
            for token in end_ids:
                mask[token >> 3] |= 1 << (token & 7)
    return masks


@cache
def _mask_threads(count: int) -> LLExecutor:
    return LLExecutor(min(count, MAX_MASK_THREADS))


class Grammars:
    """Compiles guides for one model's tokenizer. Any thread may call it, and llguidance releases the GIL meanwhile."""

    def __init__(self, model: ModelInfo, tokenizer_json: str | None) -> None:
        self._model, self._tokenizer_json = model, tokenizer_json
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()

    def compile(self, guide: Guide) -> Cursor:
        """Returns a cursor at the start of the guide, or raises a RequestError that says why it cannot be used."""
        tokenizer = self._load_tokenizer()
        try:
            return Cursor(grammar_trial.start(tokenizer, _translate(guide)), tokenizer)
        except ValueError as error:
            lines = str(error).partition("stack backtrace")[0].splitlines()
            cause = "\n".join(f"{line:.200}" for line in lines[:12])  # some quote the whole guide
            raise RequestError(f"the {guide.kind.name} guide cannot be used: {cause}") from None

    def _load_tokenizer(self) -> LLTokenizer:
        with self._loading:
            if self._tokenizer is None:
                model = self._model
                try:
                    text = self._tokenizer_json or _own_tokenizer(model.name)
                    size = max(model.vocab_size, Tokenizer.from_str(text).get_vocab_size())  # Gemma 3's has one more
                    self._tokenizer = LLTokenizer(text.lstrip(), size, model.eos_token_ids or None)
                except Exception as error:  # the many tokenizer classes raise many types
                    raise RequestError(f"guides cannot use the tokenizer of {model.name}: {error!s:.300}") from None
            return self._tokenizer


def _own_tokenizer(model: str) -> str:
    from transformers import AutoTokenizer

    backend = AutoTokenizer.from_pretrained(model, trust_remote_code=False).backend_tokenizer
    if not backend.encode("a", add_special_tokens=False).ids:  # where there are no files, transformers makes one up
        raise ValueError("it has no tokenizer files")
    backend.no_padding()
    backend.no_truncation()
    return str(backend.to_str())


def _translate(guide: Guide) -> str:
    """Returns the guide as a grammar for llguidance, once a throwaway process has compiled it within its limits."""
    text = '{"type": "object"}' if guide.kind == GuideType.JSON else guide.text
    given = json.dumps([FORMS.get(guide.kind, "json"), text, JSON_STYLE])
    command = [sys.executable, "-P", grammar_trial.__file__]
    trial = subprocess.run(command, input=given, capture_output=True, text=True, timeout=TRIAL_DEADLINE_S)
    if trial.returncode == grammar_trial.REFUSED:
        raise ValueError(json.loads(trial.stdout))
    if trial.returncode < 0:
        raise ValueError(f"it is too deep or too complex to compile within {grammar_trial.MAX_CPU_S} s")
    trial.check_returncode()
    return str(json.loads(trial.stdout))
