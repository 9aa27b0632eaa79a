"""A model's tokenizer, as the text layer uses it."""

import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.messages.identity import ModelIdentity
from tokenloom.text.chat import ChatEncoder
from tokenloom.text.chat import Conversation as Conversation
from tokenloom.text.content import in_parts, refuse_media

GREETING = [{"role": "user", "content": "Hello"}]


class Tokenizer:
    """Wraps one of transformers' tokenizers, which is its attribute `tokenizer`, and raises our errors for it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.parse_special_tokens = False  # whether what a chat's messages say may become control tokens
        self._chat_encoder = lru_cache(maxsize=8)(partial(ChatEncoder, tokenizer, self._render_chat))  # by template
        self._token_texts: dict[int, str] = {}
        self._token_bytes: dict[int, int | None] = {}
        # Decoders treat the start of a text apart: SentencePiece drops a space there. So output is decoded after a
        # token of our own, and comes out as it would in the middle of a text.
        self._anchor = self.encode_plainly(".")
        self._anchor_len = len(self._plain_text(self._anchor, skip_special_tokens=True))

    @staticmethod
    def preload(model: str | None = None) -> None:
        """Imports what `load` will need for a model. That takes seconds, which can pass while the model starts."""
        from tokenloom.storage.tokenizer import import_config_class

        if model:
            import_config_class(model)

    @classmethod
    def load(cls, source: ModelIdentity | str, revision: str | None = None) -> "Tokenizer":
        """Loads the tokenizer that goes with a loaded model, or that of a folder or of a hub id at `revision`."""
        from tokenloom.storage.tokenizer import load_tokenizer

        model = source if isinstance(source, str) else source.name
        try:
            tokenizer = cls(load_tokenizer(source, revision))
        except Exception as error:  # the many tokenizer classes raise many types
            raise ModelError(f"Cannot load the tokenizer of {model}: {error}") from None
        if not tokenizer._anchor:  # where there are no files, transformers makes an empty tokenizer
            raise ModelError(f"{model} has no tokenizer files")
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def chat_template_mentions(self, text: str) -> bool:
        return text in str(self.tokenizer.chat_template)

    def to_json(self) -> str:
        """Returns the tokenizer as the text of a tokenizer.json."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            raise ModelError(f"The tokenizer of {self.tokenizer.name_or_path} has no tokenizer.json form")
        return str(backend.to_str())

    def encode(self, prompt: str) -> list[int]:
        """Returns a prompt's tokens, with the special tokens that the model expects around them."""
        return list(self.tokenizer.encode(_whole_characters("prompt", prompt), verbose=False))

    def spans(self, text: str) -> list[tuple[int, tuple[int, int]]]:
        """Returns each token of a text, with the start and end of the characters that it stands for."""
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def encode_plainly(self, text: str) -> list[int]:
        """Returns a text's tokens, with no special tokens added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def warm_up_chats(self) -> None:
        """Builds what the first chats would otherwise wait for, which takes long with thousands of added tokens."""
        templates = self.tokenizer.chat_template or {}
        for template in templates.values() if isinstance(templates, dict) else [templates]:
            with suppress(InvalidArgumentError):  # a template that refuses this chat has been compiled all the same
                self._render_chat(GREETING, {"chat_template": template})
            if not self.parse_special_tokens:
                self._chat_encoder(template).warm_up()

    def encode_chat(
        self, messages: Conversation, check_text: Callable[[str], None] | None = None, /, **template_arguments: Any
    ) -> list[int]:
        """Returns a conversation's tokens. Only the template writes control tokens: the messages stay text.

        `check_text` gets the chat's text before it is masked or tokenized, and may raise. It is positional only, so
        that no argument of the template can take its place.
        """
        if not (self.has_chat_template or "chat_template" in template_arguments):
            raise InvalidArgumentError("messages: this model has no chat template, so give it a plain prompt")
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InvalidArgumentError(f"messages={reprlib.repr(messages)}: expected a list of dicts with a role")
        refuse_media(messages)
        if "chat_template" not in template_arguments and self._reads_only_parts:
            messages = in_parts(messages)
        arguments = {"add_generation_prompt": True} | template_arguments
        text = self._render_chat(messages, arguments)
        if check_text:
            check_text(text)
        if self.parse_special_tokens:
            return self.encode_plainly(text)
        template = self.tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        try:
            return self._chat_encoder(template).encode(text, messages, arguments)
        except RecursionError:
            raise InvalidArgumentError("messages or tools are nested too deeply") from None

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Whether the model's template loses a content that is one text, as those of some multimodal models do."""

        def keeps_text(messages: Conversation) -> bool:
            with suppress(InvalidArgumentError):
                return "Hello" in self._render_chat(messages, {})
            return False

        return not keeps_text(GREETING) and keeps_text(in_parts(GREETING))

    def _render_chat(self, messages: Conversation, arguments: dict[str, Any]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments)
        except Exception as error:  # a template can raise anything
            raise InvalidArgumentError(f"messages={reprlib.repr(messages)}: the chat template says: {error}") from None
        return _whole_characters("messages", text)

    def spellings(self, word: str) -> list[list[int]]:
        """Returns the ways in which a word is usually tokenized: as given, and with and without a leading space."""
        line = self.encode_plainly("\n")
        forms = [self.encode_plainly(_whole_characters("word", word))]
        bare = word.lstrip(" ") or word
        for text in word, bare, f" {bare}":
            ids = self.encode_plainly(f"\n{text}")  # the newline keeps SentencePiece from adding a space of its own
            forms.append(ids[len(line) :] if ids[: len(line)] == line else self.encode_plainly(text))
        return [list(form) for form in dict.fromkeys(map(tuple, forms)) if form]

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Returns the text that the tokens make in the middle of a text, so that a leading space is kept."""
        return self._plain_text(self._anchor + tokens, skip_special_tokens)[self._anchor_len :]

    def decode_prompt(self, tokens: list[int]) -> str:
        """Returns the text that the tokens make at the start of a text, with their special tokens."""
        return self._plain_text(tokens, skip_special_tokens=False)

    def spell(self, token: int) -> str:
        """Returns the text of one token, even of a special one."""
        if token not in self._token_texts:
            self._token_texts[token] = self.decode([token], skip_special_tokens=False)
        return self._token_texts[token]

    def byte_of(self, token: int) -> int | None:
        """Returns the byte that one of SentencePiece's byte tokens stands for, or None for any other token."""
        if token not in self._token_bytes:
            name = self.tokenizer.convert_ids_to_tokens(token) if len(self.spell(token)) == 1 else ""
            match = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
            self._token_bytes[token] = int(match[1], 16) if match else None
        return self._token_bytes[token]

    def _plain_text(self, tokens: list[int], skip_special_tokens: bool) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))


def _whole_characters(field: str, text: str) -> str:
    """Returns the text, or raises if it holds half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{field} holds {text[error.start]!a}, which is not a character") from None
    return text
