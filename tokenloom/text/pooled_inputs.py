"""Turns texts, and pairs of them, into the tokens that sentence-transformers would give the same model."""

import reprlib
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tokenloom.api.errors import InvalidArgumentError, ModelError
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.validation import describe_bad_token_id
from tokenloom.text.tokenizer import whole_characters

TEXTS_AT_ONCE = 64
# A long text is tokenized in ever longer pieces, from this size up, until one holds all the tokens that can be used.
FIRST_PIECE_CHARACTERS = 2**14
SLACK_TOKENS = 1024  # a piece must hold so many more, since a cut can change the tokens near it


class Input(NamedTuple):
    """The tokens of one text or one pair, with their special tokens."""

    tokens: list[int]
    token_types: list[int] | None = None
    num_skipped: int = 0  # the first tokens, if they are a prompt's and the model does not pool those


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts before, between and after its texts, and the token types of all."""

    specials: list[list[int]]  # one list more than there are texts
    special_types: list[list[int]]
    text_types: list[int]

    @classmethod
    def of(cls, tokenizer: Any, num_texts: int) -> "Frame":
        """Finds a tokenizer's frame, by tokenizing an example and seeing which tokens are not the texts'."""
        example = tokenizer(*["a"] * num_texts, return_special_tokens_mask=True)
        ids, length = example["input_ids"], len(tokenizer.encode("a", add_special_tokens=False))
        types = example.get("token_type_ids") or [0] * len(ids)
        places = [i for i, is_special in enumerate(example["special_tokens_mask"]) if not is_special]
        if not length or len(places) != length * num_texts:
            raise ModelError(f"The tokenizer of {tokenizer.name_or_path} does not show where its special tokens go")
        starts = places[::length]
        gaps = list(map(slice, [0, *(start + length for start in starts)], [*starts, len(ids)]))
        return cls([ids[gap] for gap in gaps], [types[gap] for gap in gaps], [types[start] for start in starts])

    @property
    def num_specials(self) -> int:
        return sum(map(len, self.specials))

    def around(self, *texts: list[int]) -> Input:
        """Returns the input that the texts' tokens make with the special ones."""
        tokens, types = self.specials[0].copy(), self.special_types[0].copy()
        for i, text in enumerate(texts):
            tokens += text + self.specials[i + 1]
            types += [self.text_types[i]] * len(text) + self.special_types[i + 1]
        return Input(tokens, types if any(types) else None)


NO_FRAME = Frame([[], []], [[], []], [0])


class InputMaker:
    """Tokenizes for one model. Each method takes `field`, which is what an error calls the texts.

    A text with more tokens than the model takes is refused, unless `truncate` is given. That is the most tokens to
    keep, with the special ones, or -1 for as many as the model takes.
    """

    def __init__(self, tokenizer: Any, model: ModelInfo) -> None:
        """Takes one of transformers' tokenizers, whose settings it never changes, since other threads use it too."""
        self._tokenizer, self._info, self._vocab_size = tokenizer, model.require_pooling(), model.vocab_size
        self._max_len = min(self._info.max_text_len or int(tokenizer.model_max_length), model.max_seq_len)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._is_chat = self._info.uses_chat_template  # whose template writes all special tokens
        self._frame = NO_FRAME if self._is_chat else Frame.of(tokenizer, 2 if self._info.task == "score" else 1)

    def prompt_named(self, name: str | None) -> str:
        """Returns one of the checkpoint's prompts, or without a name its default prompt, which may be empty."""
        if name is not None and name not in self._info.prompts:
            raise InvalidArgumentError(
                f"prompt_name={name!r:.100}: this model has {list(self._info.prompts) or 'none'}"
            )
        return self._info.prompts.get(name or self._info.default_prompt_name or "", "")

    def of_texts(
        self, field: str, texts: Sequence[str], prompt: str, truncate: int | None, max_each: int | None = None
    ) -> list[Input]:
        """Returns the input of each text, with the prompt before it. `max_each` cuts the text itself."""
        room = self._room(truncate)
        room = min(room, max_each or room)
        ending = self._chat_ending(field, prompt) if self._is_chat else []
        num_skipped, inputs = 0, []
        if prompt and not (self._info.pools_prompt or self._is_chat):
            num_skipped = len(self._frame.specials[0]) + len(next(self._tokenize("prompt", [prompt])))
        for i, tokens in enumerate(self._tokenize(field, texts, prompt)):
            if truncate is None:
                self._refuse_if_long(f"{field}[{i}]", len(tokens))
            if len(tokens) > room and ending:  # the last token is what a decoder pools, so the template's end must stay
                tokens = (self._cut(tokens, room)[: -len(ending)] + ending)[-room:]
            if not (framed := self._frame.around(self._cut(tokens, room))).tokens:
                raise InvalidArgumentError(f"{field}[{i}]={reprlib.repr(texts[i])} has no tokens")
            inputs.append(framed._replace(num_skipped=min(num_skipped, len(framed.tokens) - 1)))
        return inputs

    def of_token_ids(self, field: str, texts: Sequence[list[int]], truncate: int | None) -> list[Input]:
        """Returns the input of each list of ids. They must have their special tokens, and get no prompt."""
        before, after = self._frame.specials
        room, inputs = self._room(truncate), []
        for i, ids in enumerate(texts):
            end = len(ids) - len(after)
            if not ids or end < len(before) or ids[: len(before)] != before or ids[end:] != after:
                raise InvalidArgumentError(
                    f"{field}[{i}]={reprlib.repr(ids)} is not from this model's tokenizer, which makes "
                    f"[{', '.join(map(str, [*before, '...', *after]))}]. Send the text instead; LangChain's "
                    "OpenAIEmbeddings does with check_embedding_ctx_length=False"
                )
            if truncate is None:
                self._refuse_if_long(f"{field}[{i}]", end - len(before))
            inputs.append(self._frame.around(self._cut(ids[len(before) : end], room)))
            if fault := describe_bad_token_id(inputs[-1].tokens, self._vocab_size):
                raise InvalidArgumentError(f"{field}[{i}] {fault}")
        return inputs

    def of_pairs(
        self,
        field: str,
        queries: Sequence[str],
        documents: Sequence[str],
        prompt: str,
        truncate: int | None,
        max_each: int | None = None,
    ) -> list[Input]:
        """Returns the input of each document with its query, or with the only one. `max_each` cuts the document."""
        room, firsts, inputs = self._room(truncate), list(self._tokenize("query", queries, prompt)), []
        for i, second in enumerate(self._tokenize(field, documents)):
            first, second = firsts[i % len(firsts)], self._cut(second, max_each or len(second))
            if truncate is None:
                self._refuse_if_long(f"{field}[{i}], with the query,", len(first) + len(second))
            first_len, second_len = _shares(len(first), len(second), room)
            inputs.append(self._frame.around(self._cut(first, first_len), self._cut(second, second_len)))
        return inputs

    def _room(self, truncate: int | None) -> int:
        """Returns how many tokens an input may have beside its special ones."""
        least = self._frame.num_specials + 1
        if truncate is not None and not (type(truncate) is int and (truncate == -1 or truncate >= least)):
            raise InvalidArgumentError(f"truncate_prompt_tokens={truncate!r}: expected -1, or a number from {least} up")
        most = self._max_len if truncate is None or truncate == -1 else min(truncate, self._max_len)
        return max(0, most - self._frame.num_specials)

    def _refuse_if_long(self, subject: str, num_plain: int) -> None:
        if (length := num_plain + self._frame.num_specials) > self._max_len:
            count = f"over {self._max_len}" if num_plain > self._max_len + SLACK_TOKENS else length
            raise InvalidArgumentError(
                f"{subject} has {count} tokens, and this model takes {self._max_len}: "
                "shorten it, or set truncate_prompt_tokens=-1 to have it cut"
            )

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        """Keeps at most `length` tokens, at the end that the tokenizer's truncation keeps."""
        return tokens[max(0, len(tokens) - length) :] if self._keeps_end else tokens[:length]

    def _chat_ending(self, field: str, prompt: str) -> list[int]:
        """Returns the tokens that the chat template puts after any text."""
        one, other = self._tokenize(field, ["a", "b c"], prompt)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
        return [token for token, _ in shared][::-1]

    def _tokenize(self, field: str, texts: Sequence[str], prompt: str = "") -> Iterator[list[int]]:
        """Yields each text's tokens without the frame. Of one that is far too long, it may yield only enough."""
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = texts[start : start + TEXTS_AT_ONCE]
            for text, tokens in zip(some, self._encode(field, some, prompt, FIRST_PIECE_CHARACTERS), strict=True):
                size = FIRST_PIECE_CHARACTERS
                while size < len(text) and len(tokens) <= self._max_len + SLACK_TOKENS:
                    (tokens,) = self._encode(field, [text], prompt, size := 4 * size)
                yield tokens

    def _encode(self, field: str, texts: Sequence[str], prompt: str, size: int) -> list[list[int]]:
        """Tokenizes `size` characters of each text, at the end that truncation keeps."""
        pieces = [self._prompted(field, prompt, text[-size:] if self._keeps_end else text[:size]) for text in texts]
        whole_characters(field, "".join(pieces))
        off = dict.fromkeys(["add_special_tokens", "return_attention_mask", "return_token_type_ids", "verbose"], False)
        return list(self._tokenizer(pieces, **off)["input_ids"])

    def _prompted(self, field: str, prompt: str, text: str) -> str:
        """Returns a text after its prompt, as a chat if the model reads those."""
        if self._info.lowers_case:
            prompt, text = prompt.lower(), text.lower()
        if not self._is_chat:
            return prompt + text
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages.append({"role": "user", "content": text})
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # a template can raise anything
            raise InvalidArgumentError(
                f"{field} has {reprlib.repr(text)}, and the chat template says: {error}"
            ) from None


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text of a pair keeps. The longer gives way, until both are equally long."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
