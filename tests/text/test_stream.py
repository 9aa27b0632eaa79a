"""`TextStream` returns, token for token, what the simple definition does on the tokens' real bytes."""

import codecs
import random

import pytest
import transformers
from test_text import llama_tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tokenloom import SamplingParams
from tokenloom.text.detokenizer import EchoOffsets
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

from helpers import DISTILGPT2

BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


def real_bytes(tokenizer, token, skip_special_tokens):
    """Returns a token's bytes, by the rules of its kind of vocabulary."""
    name = tokenizer.tokenizer.convert_ids_to_tokens(token) or ""
    if token in tokenizer.tokenizer.added_tokens_decoder:
        return b"" if skip_special_tokens and token in tokenizer.special_ids else name.encode()
    if isinstance(tokenizer.tokenizer, transformers.LlamaTokenizer):
        return bytes.fromhex(name[3:5]) if name.startswith("<0x") else name.replace("▁", " ").encode()
    return bytes(BYTE_OF_LETTER[letter] for letter in name)


def simple_texts(tokenizer, tokens, skip_special_tokens):
    """Yields each token's text, by decoding all the bytes so far but for a character that may still be finished."""
    data, num_taken = b"", 0
    for token in tokens:
        data += real_bytes(tokenizer, token, skip_special_tokens)
        text, _ = codecs.utf_8_decode(data, "replace", False)
        yield text[num_taken:]
        num_taken = len(text)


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


def test_an_offset_is_that_of_the_character_with_the_tokens_first_byte(broken):
    (tokenizer, phrases), rng = broken, random.Random(0)
    for _ in range(100):
        stream, data = TextStream(tokenizer, SamplingParams(stop="never")), b""
        for token in (token for phrase in rng.choices(phrases, k=8) for token in phrase):
            stream.add(token)
            if own := real_bytes(tokenizer, token, True):
                assert stream.offset == len((data + own[:1]).decode(errors="replace")) - 1
            data += own


def test_one_invalid_byte_spoils_no_character_beside_it():
    tokenizer = Tokenizer(llama_tokenizer())
    tokens = tokenizer.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in b"\xff" + "€".encode() + b"\xfe"])
    assert (
        "".join(steps_of(tokenizer, tokens, SamplingParams())[0]) == tokenizer.decode_prompt(tokens) == "\ufffd€\ufffd"
    )


def test_a_tokenizer_that_is_written_in_python_gives_its_bytes_too():
    tokenizer = Tokenizer(transformers.ByT5Tokenizer(extra_ids=0))
    assert "".join(steps_of(tokenizer, tokenizer.encode_plainly("Tea 🫖"), SamplingParams())[0]) == "Tea 🫖"


@pytest.mark.parametrize("text", ["London is 🫖 is", " is<s> on"])
def test_an_echos_offsets_leave_out_what_the_tokenizer_has_added(text):
    tokenizer = Tokenizer(llama_tokenizer())
    offsets, (tokens, spans) = EchoOffsets(tokenizer, text), zip(*tokenizer.spans(text), strict=True)
    assert [offsets.of_next(token) for token in tokens] == [start for start, _ in spans]
