"""`TextStream` returns, token for token, what the simple definition does, and decodes each token only a few times."""

import random

import pytest
from test_text import llama_tokenizer

from tokenloom import SamplingParams
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

from helpers import DISTILGPT2


def simple_texts(tokenizer, tokens, skip_special_tokens):
    """Yields each token's text, by decoding all the tokens since the text last ended in a whole character."""
    pending, num_taken = [], 0
    for token in tokens:
        pending.append(token)
        text = tokenizer.decode(pending, skip_special_tokens)
        whole = text.rstrip("\ufffd")
        yield whole[num_taken:]
        pending, num_taken = ([], 0) if whole == text else (pending, max(num_taken, len(whole)))


def simple_steps(tokenizer, tokens, params):
    """Returns each token's settled text, the rest, and the stop that matched, by trying every stop everywhere."""
    steps, text, cut, stops = [], "", 0, params.stop_strings
    for count, new_text in enumerate(simple_texts(tokenizer, tokens, params.skip_special_tokens), 1):
        text, shown = text + new_text, len("".join(steps))
        matches = [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop, cut)) >= 0]
        if matches and count > params.min_tokens:
            end, start, stop = min(matches)
            return [*steps, text[shown : end if params.include_stop_str_in_output else start]], stop
        starts = (i for i in range(len(text)) for stop in stops if stop.startswith(text[i:]) and stop != text[i:])
        cut = min(starts, default=len(text))
        steps.append(text[shown : None if params.include_stop_str_in_output else cut])
    return [*steps, text[len("".join(steps)) :]], None


def steps_of(tokenizer, tokens, params):
    stream, steps = TextStream(tokenizer, params), []
    for token in tokens:
        steps.append(stream.add(token))
        if stream.stop_string:
            return steps, stream.stop_string
    return [*steps, stream.finish()], None


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer.load(DISTILGPT2)


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def broken(request, byte_level):
    """Returns a tokenizer, and phrases of its tokens: halves of characters, invalid bytes, and tokens without text."""
    if request.param == "byte level":
        # GPT-2 writes each byte as a character. "¶æ" ends one character and begins the next; "ï¿½" is U+FFFD itself.
        tokenizer, names = byte_level, ["ÿ", "a", "æ", "Ŀ ¶æ", "ð Ł", "Ł", "ĠðŁ", "ï¿½", "ï ¿ ½", "<|endoftext|>"]
    else:
        tokenizer = Tokenizer(llama_tokenizer())
        tokenizer.tokenizer.add_tokens(["\ufffd"])
        names = [
            "<0xFF>",
            "<0x41>",
            "<0xE2>",
            "<0x82>",
            "<0xE2> <0x82> <0xAC>",
            "<0xEF> <0xBF> <0xBD>",
            "\ufffd",
            "on",
            "</s>",
        ]
    vocab = tokenizer.tokenizer.get_vocab()
    return tokenizer, [[vocab[name] for name in phrase.split()] for phrase in names] + [[len(vocab) + 9]]


def test_stop_strings_match_as_in_the_simple_definition(byte_level):
    rng = random.Random(0)
    vocabulary = [
        byte_level.encode(text)[0] for text in ("a", "b", "aa", "ab", "ba", "aba", "aaaa", "é", "<|endoftext|>")
    ]
    for _ in range(700):
        stops = ["".join(rng.choices("aabé", k=rng.randint(1, 7))) for _ in range(rng.randint(1, 5))]
        options = {"min_tokens": rng.choice([0, 0, 3, 8]), "include_stop_str_in_output": rng.random() < 0.5}
        case = byte_level, rng.choices(vocabulary, k=12), SamplingParams(stop=stops, **options)
        assert steps_of(*case) == simple_steps(*case), case


def test_broken_characters_decode_as_in_the_simple_definition(broken):
    (tokenizer, phrases), rng = broken, random.Random(0)
    for _ in range(120):
        runs = [rng.choice(phrases) * rng.choice([1, 1, 2, 5, 11]) for _ in range(8)]
        case = (
            tokenizer,
            [token for run in runs for token in run],
            SamplingParams(skip_special_tokens=rng.random() < 0.5),
        )
        assert steps_of(*case) == simple_steps(*case), case


def test_tokens_that_complete_no_character_are_not_decoded_again_and_again(broken, monkeypatch):
    (tokenizer, phrases), lengths = broken, []
    decode = tokenizer.decode

    def counting_decode(tokens, skip_special_tokens):
        lengths.append(len(tokens))
        return decode(tokens, skip_special_tokens)

    monkeypatch.setattr(tokenizer, "decode", counting_decode)
    for first in phrases[0], phrases[2]:
        for phrase in phrases:
            lengths.clear()
            steps_of(tokenizer, tokens := first + phrase * 100, SamplingParams())
            assert sum(lengths) < 12 * len(tokens), phrase
