"""A model's tokens as llguidance sees them."""

from contextlib import suppress

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from tokenloom.api.model_info import ModelInfo
from tokenloom.storage.token_bytes import bytes_of_token

SPECIAL = b"\xff"  # llguidance's mark, before the name of a token that is no text
NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


class Vocabulary:
    """Gives llguidance each token's bytes, and spells the text that a guide leaves no choice about.

    llguidance can read a tokenizer.json itself. But it then spells such text as a prompt, where it is normalised and
    may become a special token, and the guide rejects what it has itself forced.
    """

    bos_token_id = None

    def __init__(self, tokenizer_json: str, model: ModelInfo) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # as text
        size = max(model.vocab_size, tokenizer.get_vocab_size())  # Gemma 3's tokenizer has one token more
        self.tokens = [each or SPECIAL + b"<%d>" % i for i, each in enumerate(self._read_bytes(size, model.vocab_size))]
        self._ids = {each: token for token, each in enumerate(self.tokens) if not each.startswith(SPECIAL)}
        self._longest = max(map(len, self._ids))
        self._line = self._encode("\n")
        self.eos_token_id = (eos_ids := model.eos_token_ids or self._some_special())[0]
        self.missing_bytes = sorted(set(range(256)) - NEVER_IN_UTF8 - set(b"".join(self._ids)))
        self.for_llguidance = LLTokenizer(TokenizerWrapper(self), eos_token=eos_ids)

    def __call__(self, text: bytes) -> list[int]:
        """Returns tokens that have exactly these bytes. They are the usual ones, wherever those do."""
        with suppress(UnicodeDecodeError):
            # After a newline, SentencePiece adds no space of its own.
            for before, num_before in ("", 0), ("\n", len(self._line)):
                tokens = self._encode(before + text.decode())[num_before:]
                if b"".join(self.tokens[token] for token in tokens) == text:
                    return tokens
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """Takes the longest token at each place, up to a byte that no token begins with."""
        tokens, start = [], 0
        while end := next((end for end in range(start + self._longest, start, -1) if text[start:end] in self._ids), 0):
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _read_bytes(self, size: int, num_writable: int) -> list[bytes]:
        """Returns the bytes of each token. One that is special, or that the model cannot write, has none."""
        tokenizer, anchor = self._tokenizer, self._encode(".")  # which keeps a token's leading space
        start = len(tokenizer.decode(anchor))
        texts = tokenizer.decode_batch([[*anchor, token] for token in range(num_writable)], skip_special_tokens=True)
        known = [bytes_of_token(tokenizer.id_to_token(token) or "", text[start:]) for token, text in enumerate(texts)]
        return known + [b""] * (size - num_writable)

    def _some_special(self) -> list[int]:
        """Adds a token that llguidance can take for the EOS of a model that names none."""
        self.tokens.append(SPECIAL + b"<end>")
        return [len(self.tokens) - 1]
