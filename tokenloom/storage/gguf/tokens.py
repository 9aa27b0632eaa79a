"""Reads the tokens of a GGUF file's vocabulary, and finds those that end a text."""

from collections.abc import Iterator
from pathlib import Path

from gguf import GGUFValueType, TokenType

from tokenloom.storage.gguf.file import read_metadata
from tokenloom.storage.gguf.header import StoredList
from tokenloom.storage.gguf.metadata import Metadata

# A file has room for one token of each role, though a model may have more. So llama.cpp also knows these by name.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "<EOT>", "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>"),
}
MARKERS = {*END_TOKENS, "<start_of_turn>"}  # control tokens, though some files give them another type
SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"  # as `tokenizer.ggml.model` has them
SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}


def typed_tokens(metadata: Metadata) -> Iterator[tuple[str, int]]:
    """Yields each token with its TokenType."""
    tokens = metadata.need(key := "tokenizer.ggml.tokens", StoredList)
    if tokens.kind != GGUFValueType.STRING:
        raise metadata.invalid(key, "expected strings")
    types = by_token(metadata, "token_type", TokenType.NORMAL)
    for token, kind in zip(tokens, types, strict=True):
        yield token, TokenType.CONTROL if token in MARKERS else int(kind)


def ordinary_tokens(first: Path) -> dict[int, str]:
    """Returns the text of each token that has not been added to a model's vocabulary, by id, given its first file."""
    tokens = enumerate(typed_tokens(read_metadata(first)))
    return {number: token for number, (token, kind) in tokens if kind in (TokenType.NORMAL, TokenType.BYTE)}


def by_token(metadata: Metadata, name: str, default: float) -> list[float]:
    """Returns a list that has a number for each token."""
    key, count = f"tokenizer.ggml.{name}", len(metadata.need("tokenizer.ggml.tokens", StoredList))
    if metadata.peek(key) is None:
        return [default] * count
    if len(numbers := metadata.need(key, StoredList)) != count or numbers.kind == GGUFValueType.STRING:
        raise metadata.invalid(key, f"expected a number for each of its {count} tokens")
    return list(numbers)


def token_of(metadata: Metadata, role: str, count: int) -> int | None:
    """Returns which of `count` tokens has a role, such as `bos`, or None if none has."""
    key = f"tokenizer.ggml.{role}_token_id"
    if metadata.peek(key) is None:
        return SENTENCEPIECE_ROLES.get(role) if metadata.peek("tokenizer.ggml.model") == SENTENCEPIECE else None
    if (token := metadata.need(key, int)) in (-1, 2**32 - 1):
        return None
    if not 0 <= token < count:
        raise metadata.invalid(key, f"it has only {count} tokens")
    return token


def end_tokens(metadata: Metadata, vocab_size: int) -> list[int]:
    """Returns the tokens that end a text or a turn, with the file's `eos` first."""
    ends = [token_of(metadata, role, vocab_size) for role in ("eos", "eot", "eom")]
    if metadata.peek(key := "tokenizer.ggml.tokens") is not None:
        if len(metadata.need(key, StoredList)) != vocab_size:
            raise metadata.invalid(key, f"the model has {vocab_size} tokens")
        tokens = enumerate(typed_tokens(metadata))
        ends += [number for number, (token, kind) in tokens if kind == TokenType.CONTROL and token in END_TOKENS]
    return [token for token in dict.fromkeys(ends) if token is not None]
