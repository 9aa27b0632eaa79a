"""Guided decoding, on llguidance: compiles a guide into a grammar, from which `masks.py` makes masks."""

import json
import subprocess
import sys
import threading

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import RequestError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import JSON_STYLE, Guide
from tokenloom.messages.identity import ModelIdentity
from tokenloom.sampling import grammar_trial
from tokenloom.sampling.masks import Grammar

FORMS = {GuideType.REGEX: "regex", GuideType.EBNF_GRAMMAR: "ebnf"}
TRIAL_DEADLINE_S = 60


class Grammars:
    """Compiles guides for one model's tokenizer. Any thread may call it, and llguidance releases the GIL meanwhile."""

    def __init__(self, model: ModelInfo, tokenizer_json: str | None, identity: ModelIdentity | None = None) -> None:
        self._model, self._tokenizer_json, self._source = model, tokenizer_json, identity or model.name
        self._tokenizer: LLTokenizer | None = None
        self._loading = threading.Lock()

    def compile(self, guide: Guide) -> Grammar:
        """Returns the guide's grammar, or raises a RequestError that says why it cannot be used."""
        tokenizer = self._load_tokenizer()
        try:
            return Grammar(grammar_trial.start(tokenizer, _translate(guide)), tokenizer)
        except ValueError as error:
            lines = str(error).partition("stack backtrace")[0].splitlines()
            cause = "\n".join(f"{line:.200}" for line in lines[:12])  # some quote the whole guide
            raise RequestError(f"the {guide.kind.name} guide cannot be used: {cause}") from None

    def _load_tokenizer(self) -> LLTokenizer:
        with self._loading:
            if self._tokenizer is None:
                model = self._model
                try:
                    text = self._tokenizer_json or _own_tokenizer(self._source)
                    size = max(model.vocab_size, Tokenizer.from_str(text).get_vocab_size())  # Gemma 3's has one more
                    self._tokenizer = LLTokenizer(text.lstrip(), size, model.eos_token_ids or None)
                except Exception as error:  # the many tokenizer classes raise many types
                    raise RequestError(f"guides cannot use the tokenizer of {model.name}: {error!s:.300}") from None
            return self._tokenizer


def _own_tokenizer(source: ModelIdentity | str) -> str:
    from tokenloom.storage.tokenizer import load_tokenizer  # which imports transformers

    backend = load_tokenizer(source).backend_tokenizer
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
