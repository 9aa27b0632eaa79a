"""Guided decoding, on llguidance: compiles a guide into a grammar, from which `masks.py` makes masks."""

import json
import subprocess
import sys
import threading

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import RequestError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import JSON_STYLE, Guide
from tokenloom.messages.identity import ModelIdentity
from tokenloom.sampling import grammar_trial
from tokenloom.sampling.masks import Grammar
from tokenloom.sampling.vocabulary import Vocabulary

TRIAL_DEADLINE_S = 60


class Grammars:
    """Compiles guides for one model's tokenizer. Any thread may call it, and llguidance releases the GIL meanwhile."""

    def __init__(self, model: ModelInfo, tokenizer_json: str | None) -> None:
        self._model, self._tokenizer_json = model, tokenizer_json
        self.identity: ModelIdentity | None = None  # of the latest load: an update has a copy of the tokenizer
        self._vocabulary: Vocabulary | None = None
        self._loading = threading.Lock()

    def compile(self, guide: Guide) -> Grammar:
        """Returns the guide's grammar, or raises a RequestError that says why it cannot be used."""
        vocabulary = self._load_vocabulary()
        try:
            grammar = _translate(guide, vocabulary.missing_bytes)
            return Grammar(grammar_trial.start(vocabulary.for_llguidance, grammar), vocabulary.for_llguidance)
        except ValueError as error:
            lines = str(error).partition("stack backtrace")[0].splitlines()
            cause = "\n".join(f"{line:.300}" for line in lines[:12])  # some quote the whole guide
            kind = "chat's" if guide.is_composed else guide.kind.name
            raise RequestError(f"the {kind} guide cannot be used: {cause}") from None

    def finish_loading(self) -> None:
        """Waits for any thread that is loading the tokenizer, which goes on after its request has been cancelled."""
        with self._loading:
            pass

    def _load_vocabulary(self) -> Vocabulary:
        with self._loading:
            if self._vocabulary is None:
                model, source = self._model, self.identity or self._model.name
                try:
                    self._vocabulary = Vocabulary(self._tokenizer_json or _own_tokenizer(source), model)
                except Exception as error:  # the many tokenizer classes raise many types
                    raise RequestError(f"guides cannot use the tokenizer of {model.name}: {error!s:.300}") from None
            return self._vocabulary


def _own_tokenizer(source: ModelIdentity | str) -> str:
    from tokenloom.storage.tokenizer import load_tokenizer  # which imports transformers

    backend = load_tokenizer(source).backend_tokenizer
    if not backend.encode("a", add_special_tokens=False).ids:  # where there are no files, transformers makes one up
        raise ValueError("it has no tokenizer files")
    return str(backend.to_str())


def _form_of(guide: Guide) -> str:
    """Returns the name that the trial has for a guide's language."""
    if guide.kind == GuideType.EBNF_GRAMMAR:
        return "composed" if guide.is_composed else "ebnf"
    return "regex" if guide.kind == GuideType.REGEX else "json"


def _translate(guide: Guide, missing_bytes: list[int]) -> str:
    """Returns the guide as a grammar for llguidance, once a throwaway process has compiled it within its limits."""
    text = '{"type": "object"}' if guide.kind == GuideType.JSON else guide.text
    given = json.dumps([_form_of(guide), text, JSON_STYLE, missing_bytes])
    command = [sys.executable, "-P", grammar_trial.__file__]
    trial = subprocess.run(command, input=given, capture_output=True, text=True, timeout=TRIAL_DEADLINE_S)
    if trial.returncode == grammar_trial.REFUSED:
        raise ValueError(json.loads(trial.stdout))
    if trial.returncode < 0:
        raise ValueError(f"it is too deep or too complex to compile within {grammar_trial.MAX_CPU_S} s")
    trial.check_returncode()
    return str(json.loads(trial.stdout))
