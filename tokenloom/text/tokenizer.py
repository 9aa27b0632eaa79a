"""A model's tokenizer, as the text layer uses it."""

import reprlib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.executor.launch.placement import may_run_a_rank_here
from tokenloom.messages.identity import ModelIdentity
from tokenloom.storage.token_bytes import bytes_of_token
from tokenloom.text.chat.content import Conversation as Conversation
from tokenloom.text.chat.content import check_messages, in_parts
from tokenloom.text.chat.encoder import ChatEncoder
from tokenloom.text.chat.template import GREETING, Template


class Tokenizer:
    """Wraps one of transformers' tokenizers, which is its attribute `tokenizer`, and raises our errors for it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.parse_special_tokens = False  # whether what a chat's messages say may become control tokens
        self._chat_encoder = lru_cache(maxsize=8)(partial(ChatEncoder, tokenizer, self._render_chat))  # by template
        self._template = lru_cache(maxsize=8)(partial(Template, tokenizer, self._render_chat))
        self._token_bytes: dict[int, bytes] = {}
        # Decoders treat the start of a text apart: SentencePiece drops a space there. So output is decoded after a
        # token of our own, and comes out as it would in the middle of a text.
        self._anchor = self.encode_plainly(".")
        self._anchor_len = len(self._plain_text(self._anchor))

    @staticmethod
    def preload(model: str | None = None) -> None:
        """Imports what `load` will need for a model. That takes seconds, which can pass while spawned ranks start.

        Under a launcher it does nothing: the rank's thread imports the same packages, and two threads must not.
        """
        if may_run_a_rank_here():
            return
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

    def chat_template(self, template_arguments: Mapping[str, Any]) -> Template:
        """Returns the template that renders a chat with these arguments. A tokenizer may have another for tools."""
        if not (self.has_chat_template or template_arguments.get("chat_template")):
            raise InvalidArgumentError("messages: this model has no chat template, so give it a plain prompt")
        source, tools = template_arguments.get("chat_template"), template_arguments.get("tools")
        try:
            return self._template(self.tokenizer.get_chat_template(source, tools))
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"chat_template={reprlib.repr(source)}: {error}") from None

    def use_chat_template(self, source: str) -> None:
        """Puts a template in the place of the model's own, or raises if it is none."""
        from jinja2 import TemplateSyntaxError

        if "{%" not in source and "{{" not in source:
            raise InvalidArgumentError(f"chat_template={reprlib.repr(source)}: expected a Jinja template's text")
        try:
            self.tokenizer.apply_chat_template(GREETING, chat_template=source, tokenize=False)
        except TemplateSyntaxError as error:
            raise InvalidArgumentError(f"chat_template, line {error.lineno}: {error.message}") from None
        except Exception:  # a template may refuse this chat
            pass
        self.tokenizer.chat_template = source

    @property
    def start_of_document(self) -> list[int]:
        """Returns the prompt after which the model writes a new document: its BOS, or else its EOS."""
        return [token for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if token is not None][:1]

    def to_json(self) -> str:
        """Returns the tokenizer as the text of a tokenizer.json."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            raise ModelError(f"The tokenizer of {self.tokenizer.name_or_path} has no tokenizer.json form")
        return str(backend.to_str())

    def encode(self, prompt: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns a prompt's tokens, by default with the special tokens that the model expects around them."""
        text = whole_characters("prompt", prompt)
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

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
            self._template(template)
            if not self.parse_special_tokens:
                self._chat_encoder(template).warm_up()

    def encode_chat(
        self, messages: Conversation, check_text: Callable[[str], None] | None = None, /, **template_arguments: Any
    ) -> list[int]:
        """Returns a conversation's tokens. Only the template writes control tokens: the messages stay text.

        `check_text` gets the chat's text before it is masked or tokenized, and may raise. It is positional only, so
        that no argument of the template can take its place.
        """
        template = self.chat_template(template_arguments)
        check_messages(messages)
        if template.reads_only_parts:
            messages = in_parts(messages)
        arguments = {"add_generation_prompt": True} | template_arguments
        text = self._render_chat(messages, arguments)
        if check_text:
            check_text(text)
        if self.parse_special_tokens:
            return self.encode_plainly(text)
        try:
            return self._chat_encoder(template.source).encode(text, messages, arguments)
        except RecursionError:
            raise InvalidArgumentError("messages or tools are nested too deeply") from None

    def _render_chat(self, messages: Conversation, arguments: dict[str, Any]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments)
        except Exception as error:  # a template can raise anything
            raise InvalidArgumentError(f"messages={reprlib.repr(messages)}: the chat template says: {error}") from None
        return whole_characters("messages", text)

    def spellings(self, word: str) -> list[list[int]]:
        """Returns the ways in which a word is usually tokenized: as given, and with and without a leading space."""
        line = self.encode_plainly("\n")
        forms = [self.encode_plainly(whole_characters("word", word))]
        bare = word.lstrip(" ") or word
        for text in word, bare, f" {bare}":
            ids = self.encode_plainly(f"\n{text}")  # the newline keeps SentencePiece from adding a space of its own
            forms.append(ids[len(line) :] if ids[: len(line)] == line else self.encode_plainly(text))
        return [list(form) for form in dict.fromkeys(map(tuple, forms)) if form]

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes in the middle of a text, also of a special one. One past the vocabulary has none."""
        if token not in self._token_bytes:
            text = self._plain_text([*self._anchor, token])[self._anchor_len :]
            self._token_bytes[token] = bytes_of_token(self.tokenizer.convert_ids_to_tokens(token) or "", text)
        return self._token_bytes[token]

    def spell(self, token: int) -> str:
        """Returns the text of one token, with U+FFFD for bytes that are no whole character."""
        return self.bytes_of(token).decode(errors="replace")

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Returns the text that the tokens make in the middle of a text, so that a leading space is kept."""
        kept = (token for token in tokens if not (skip_special_tokens and token in self.special_ids))
        return b"".join(map(self.bytes_of, kept)).decode(errors="replace")

    def decode_prompt(self, tokens: list[int]) -> str:
        """Returns the text that the tokens make at the start of a text, with their special tokens."""
        text = self.decode(tokens, skip_special_tokens=False)
        return text[1:] if text.startswith(" ") and self._plain_text(tokens[:1]) != self.spell(tokens[0]) else text

    def _plain_text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def whole_characters(field: str, text: str) -> str:
    """Returns the text, or raises if it holds half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{field} holds {text[error.start]!a}, which is not a character") from None
    return text
