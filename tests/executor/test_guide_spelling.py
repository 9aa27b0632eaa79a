"""A guide that is accepted can be completed, whatever the tokenizer would make of its text in a prompt."""

import json

import llguidance
import pytest
import transformers

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import RequestError
from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.decoding import Guide
from tokenloom.sampling import grammar_trial
from tokenloom.sampling.grammars import Grammars
from tokenloom.sampling.vocabulary import Vocabulary
from tokenloom.text.tokenizer import Tokenizer

from helpers import SMOL

# Special and added tokens, SentencePiece's own space, what a normaliser would compose, and plain bytes.
TEXTS = "a<|im_end|>b", "a</s>b", "<think>b", "a<|endoftext|>", "a▁b", " London is", "e\u0301x", "a      b", "🫖 \ufffd"


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *"▁.</s>Lond", "</", "s>", "on", "▁L", *(f"<0x{x:02X}>" for x in range(256))]
    merges = [("<", "/"), ("s", ">"), ("</", "s>"), ("o", "n"), ("▁", "L")]
    return transformers.LlamaTokenizer({piece: i for i, piece in enumerate(dict.fromkeys(pieces))}, merges)


def info_of(tokenizer):
    return ModelInfo(len(tokenizer), 0, [tokenizer.eos_token_id])


@pytest.mark.parametrize("name", [SMOL, "sentencepiece", pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.slow)])
def test_forced_text_is_spelled_with_exactly_its_bytes(name):
    tokenizer = sentencepiece() if name == "sentencepiece" else transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<think>"])
    codec = Tokenizer(tokenizer)
    vocabulary = Vocabulary(codec.to_json(), info_of(tokenizer))
    for text in TEXTS:
        grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {json.dumps(text, ensure_ascii=False)}")
        matcher, tokens = grammar_trial.start(vocabulary.for_llguidance, grammar), []
        while not matcher.is_accepting():
            tokens.append(matcher.compute_logit_bias().rindex(200))
            assert matcher.consume_token(tokens[-1]), text
        assert codec.decode(tokens, skip_special_tokens=True) == text
    ordinary = [token for token in range(0, len(tokenizer), 7) if token not in codec.special_ids]
    assert [vocabulary.tokens[token] for token in ordinary] == [codec.bytes_of(token) for token in ordinary]


def test_a_guide_that_needs_a_byte_which_no_token_has_is_refused():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    grammars = Grammars(info_of(tokenizer), tokenizer.backend_tokenizer.to_str())
    for regex, byte in ("abc\x04", "0x04"), ("yes|n[a-z]{5}\U00050000", "0xf1"):
        with pytest.raises(RequestError, match=f"needs the byte {byte}"):
            grammars.compile(Guide(GuideType.REGEX, regex))
    assert grammars.compile(Guide(GuideType.REGEX, "a[\x00-\x1f]b\x04?"))


def test_an_unknown_format_is_an_annotation_in_any_schema():
    schema = {"properties": {"format": {"const": {"format": "path"}}, "a": {"type": "string", "format": "path"}}}
    translated = grammar_trial.translate_and_try("json", json.dumps(schema), {}, [])
    (kept,) = (each["json_schema"]["properties"] for each in json.loads(translated)["grammars"])
    assert kept == schema["properties"] | {"a": {"type": "string"}}
