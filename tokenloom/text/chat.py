"""Encodes a rendered chat so that only its template, and no message, writes control tokens.

The template is rendered twice: with the client's strings as they are, and with their brackets masked. The second text
shows which control tokens are the template's own. If the first has no others, its tokens are used as they come, so an
ordinary chat gets exactly transformers' ids.

transformers' `sanitize_control_tokens` is not enough: it misses keys and tokens that are spelled across two strings,
and it refuses a vocabulary that holds the token's text.
"""

import secrets
from collections import Counter
from functools import cached_property
from typing import Any

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.control_tokens import ControlTokens


class ChatEncoder:
    """Encodes the chats of one template. It changes nothing in the tokenizer, so any thread may use it."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._unknown_id = tokenizer, tokenizer.unk_token_id
        self.control = ControlTokens(tokenizer, template)

    def encode(self, text: str, masked_text: str) -> list[int]:
        """Returns the tokens of a chat, from its two renderings."""
        tokens = list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if not self._has_stray_tokens(tokens, text, masked_text):
            return tokens
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_with_aliases(masked_text)
        return self._encode_in_pieces(masked_text)

    def _has_stray_tokens(self, tokens: list[int], text: str, masked_text: str) -> bool:
        """Whether the tokens hold a control token more often than the template wrote it.

        The tokens are counted as well as the text, because a normalizer can make one out of other characters.
        """
        counts = Counter(filter(self.control.texts.__contains__, tokens))
        for token, count in counts.items():
            num_written = masked_text.count(spelling := self.control.texts[token])
            if text.count(spelling) > num_written or (count > num_written and token != self._unknown_id):
                return True
        return False

    def _encode_with_aliases(self, masked_text: str) -> list[int]:
        """Encodes the chat in one pass, so that spaces around the template's tokens are treated as always."""
        twin, aliases, original_ids = self._twin
        text = self.control.unmask(self.control.pattern.sub(lambda match: aliases[match[0]], masked_text))
        tokens = []
        for token in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            tokens += [original_ids[token]] if token in original_ids else self._as_text(token, twin.model)
        return tokens

    def _as_text(self, token: int, model: Any) -> list[int]:
        """Returns the token, or its characters if it is a control token that the vocabulary itself has produced."""
        if token not in self.control.texts or token == self._unknown_id:
            return [token]
        spelling = self.control.texts[token]
        tokens = [piece.id for character in spelling for piece in model.tokenize(character)]
        if token in tokens:
            raise InvalidArgumentError(f"messages hold {spelling!r}, which this tokenizer cannot write as text")
        return tokens

    @cached_property
    def _twin(self) -> tuple[Any, dict[str, str], dict[Any, int]]:
        """Returns a tokenizer that shares the vocabulary, but knows each control token only by a secret alias.

        With it come the aliases by the tokens' texts, and the original id of each of its added tokens.
        """
        from tokenizers import AddedToken, Tokenizer

        backend, secret = self._tokenizer.backend_tokenizer, secrets.token_hex(16)
        twin = Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        aliases = {text: f"<{secret}:{token}>" for token, text in self.control.texts.items()}
        added = dict(self._tokenizer.added_tokens_decoder)
        for token, text in self.control.texts.items():
            original = added[token]
            added[token] = AddedToken(aliases[text], lstrip=original.lstrip, rstrip=original.rstrip, normalized=False)
        twin.add_tokens(list(added.values()))
        return twin, aliases, {twin.token_to_id(each.content): token for token, each in added.items()}

    def _encode_in_pieces(self, masked_text: str) -> list[int]:
        """Encodes the text between the template's tokens piece by piece, for a tokenizer that is written in Python."""
        tokenizer, added = self._tokenizer, self._tokenizer.added_tokens_decoder
        own_tokens = tokenizer.convert_tokens_to_ids(self.control.pattern.findall(masked_text))
        pieces = list(map(self.control.unmask, self.control.pattern.split(masked_text)))
        for index, token in enumerate(own_tokens):
            if added[token].lstrip:
                pieces[index] = pieces[index].rstrip()
            if added[token].rstrip:
                pieces[index + 1] = pieces[index + 1].lstrip()
        tokens = []
        for index, piece in enumerate(pieces):
            tokens += tokenizer.convert_tokens_to_ids(tokenizer.tokenize(piece, split_special_tokens=True))
            tokens += own_tokens[index : index + 1]
        return tokens
