"""Encodes a rendered chat so that only its template, and no message, writes control tokens.

The template is rendered twice: with the client's strings as they are, and with their brackets masked. The second text
shows which control tokens are the template's own. If the first has no others, its tokens are used as they come, so an
ordinary chat gets exactly transformers' ids.

A template that looks inside the strings can render the masked ones differently. Such a chat gets transformers' ids if
all its control tokens can be traced to the template, and is refused otherwise.

transformers' `sanitize_control_tokens` is not enough: it misses keys and tokens that are spelled across two strings,
and it refuses a vocabulary that holds the token's text.
"""

import secrets
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.chat.content import Conversation, Render
from tokenloom.text.chat.control_tokens import ControlTokens

# These arguments of a chat template are its own source and tokens, not what a chat says.
TEMPLATE_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
TEMPLATE_SETTINGS = ("chat_template", "continue_final_message", *TEMPLATE_TOKENS)


class ChatEncoder:
    """Encodes the chats of one template. It changes nothing in the tokenizer, so any thread may use it."""

    def __init__(self, tokenizer: Any, render: Render, template: str) -> None:
        self._tokenizer, self._unknown_id = tokenizer, tokenizer.unk_token_id
        self._render, self._template = render, template
        self._mark = str(secrets.randbits(128))  # goes before the tokens that are traced to the template's source
        self.control = ControlTokens(tokenizer, template)

    def warm_up(self) -> None:
        """Builds what the first chat that spells a control token would otherwise wait for."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            _ = self._aliased_tokenizer

    def encode(self, text: str, messages: Conversation, arguments: dict[str, Any]) -> list[int]:
        """Returns the tokens of `text`, which the template has made of these messages and arguments."""
        masked_text = self._render_masked(messages, arguments)
        tokens = list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if masked_text != text and self.control.unmask(masked_text) != text:
            if stray := self._find_stray(tokens, text, self._trace(text, messages, arguments)):
                raise InvalidArgumentError(
                    f"messages may spell the control token {stray!r}, and it cannot be kept as text, because the chat "
                    "template acts on the markup in them: remove the token or that markup"
                )
            return tokens
        if not self._find_stray(tokens, text, masked_text.count):
            return tokens
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_with_aliases(masked_text)
        return self._encode_in_pieces(masked_text)

    def _render_masked(self, messages: Conversation, arguments: dict[str, Any]) -> str:
        """Returns the chat's text with all that the caller gave masked."""
        masked = {name: self.control.mask(x) for name, x in arguments.items() if name not in TEMPLATE_SETTINGS}
        return self._render([self.control.mask_message(each) for each in messages], arguments | masked)

    def _trace(self, text: str, messages: Conversation, arguments: dict[str, Any]) -> Callable[[str], int]:
        """Returns a function that says how often the template wrote a token, in a chat whose text the masks change.

        The tokens in the template's source are marked, and counted in the chat as it is. Those that the template builds
        from parts, and the tags that it may look for in a message, are counted in the masked chat.
        """

        def mark(source: str) -> str:
            return self.control.finder.replace(source, lambda x: x if x in self.control.tags else self._mark + x)

        named = {name: arguments.get(name, getattr(self._tokenizer, name)) for name in TEMPLATE_TOKENS}
        sources = named | {"chat_template": self._template}
        arguments = arguments | {name: mark(source) for name, source in sources.items() if isinstance(source, str)}
        marked, masked = self._render(messages, arguments), self._render_masked(messages, arguments)
        if marked.replace(self._mark, "") != text:  # the marks have changed it too, so they prove nothing
            marked = ""
        return lambda token: marked.count(self._mark + token) + masked.count(token) - masked.count(self._mark + token)

    def _find_stray(self, tokens: list[int], text: str, count_written: Callable[[str], int]) -> str | None:
        """Returns a control token that the tokens hold more often than the template wrote it, if there is one.

        The tokens are counted as well as the text, because a normalizer can make one out of other characters.
        """
        counts = Counter(token for token in tokens if token in self.control.texts)
        for token, count in counts.items():
            num_written = count_written(spelling := self.control.texts[token])
            if text.count(spelling) > num_written or (count > num_written and token != self._unknown_id):
                return spelling
        return None

    def _encode_with_aliases(self, masked_text: str) -> list[int]:
        """Encodes the chat in one pass, so that spaces around the template's tokens are treated as always."""
        aliased, aliases, original_ids = self._aliased_tokenizer
        text = self.control.unmask(self.control.finder.replace(masked_text, aliases.__getitem__))
        tokens = []
        for token in aliased.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            tokens += [original_ids[token]] if token in original_ids else self._as_text(token, aliased.model)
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
    def _aliased_tokenizer(self) -> tuple[Any, dict[str, str], dict[Any, int]]:
        """Returns a tokenizer that shares the vocabulary, but knows each control token only by a secret alias.

        With it come the aliases by the tokens' texts, and the original id of each of its added tokens.
        """
        from tokenizers import AddedToken, Tokenizer

        backend, secret = self._tokenizer.backend_tokenizer, secrets.token_hex(16)
        aliased = Tokenizer(backend.model)
        aliased.normalizer, aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        aliases = {text: f"<{secret}:{token}>" for token, text in self.control.texts.items()}
        added = dict(self._tokenizer.added_tokens_decoder)
        for token, text in self.control.texts.items():
            original = added[token]
            added[token] = AddedToken(aliases[text], lstrip=original.lstrip, rstrip=original.rstrip, normalized=False)
        aliased.add_tokens(list(added.values()))
        return aliased, aliases, {aliased.token_to_id(each.content): token for token, each in added.items()}

    def _encode_in_pieces(self, masked_text: str) -> list[int]:
        """Encodes the text between the template's tokens piece by piece, for a tokenizer that is written in Python."""
        tokenizer, added = self._tokenizer, self._tokenizer.added_tokens_decoder
        parts = self.control.finder.split(masked_text)
        own_tokens = tokenizer.convert_tokens_to_ids(parts[1::2])
        pieces = [self.control.unmask(part) for part in parts[::2]]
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
