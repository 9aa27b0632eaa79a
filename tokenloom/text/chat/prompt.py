"""Turns a `Chat` into what a generation needs: the prompt's ids, the reply's guide, and readers for the reply."""

import hashlib
import json
import math
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenloom.api.enums import GuideType
from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.extensions import GuidedDecodingParams
from tokenloom.text.chat import telling
from tokenloom.text.chat.content import TOOL_ROLES
from tokenloom.text.chat.formats import QWEN_CALLS, THINK_TAGS
from tokenloom.text.chat.guide import ReplyGuide
from tokenloom.text.chat.lark import Lark
from tokenloom.text.chat.markup import CALLS, Markup
from tokenloom.text.chat.messages import (
    REASONING_KEYS,
    Message,
    ParseJson,
    for_template,
    with_all_fields,
    with_one_call_each,
    without_broken_arguments,
)
from tokenloom.text.chat.reader import Reading, ReplyReader
from tokenloom.text.chat.request import Chat, Tool
from tokenloom.text.chat.schemas import ToolSchema
from tokenloom.text.guides import guided_decoding_params
from tokenloom.text.params import SamplingParams
from tokenloom.text.tokenizer import Tokenizer

ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class ChatPrompt:
    """Holds a chat that is ready to be generated from."""

    token_ids: list[int]
    guide: GuidedDecodingParams | None  # takes the place of the params' own, which is a part of it
    end_ids: list[int]  # the tokens that end a turn, whether or not the model's config names them
    reading: Reading
    has_short_ids: bool  # its calls' ids must be nine letters and digits, as in Mistral's templates
    id_seed: bytes | None = None  # with one, the same chat gets the same ids for its calls

    def new_reader(self, index: int) -> ReplyReader:
        """Returns a reader for one of the chat's replies."""
        choices = random.Random(self.id_seed and self.id_seed + b"%d" % index).choices
        prefix, length = ("", 9) if self.has_short_ids else ("call_", 24)
        return ReplyReader(self.reading, lambda: prefix + "".join(choices(ID_CHARACTERS, k=length)))


def prepare_chat(
    tokenizer: Tokenizer,
    chat: Chat,
    params: SamplingParams,
    *,
    check_text: Callable[[str], None] | None = None,
    parse_json: ParseJson = json.loads,
    repeats_ids: bool = False,
) -> ChatPrompt:
    """Renders and encodes a chat. `check_text` gets its text before that is tokenized, and may raise.

    With `repeats_ids`, the same chat always gets the same ids for its calls.
    """
    try:
        setup = _ChatSetup(tokenizer, chat, params)
        messages = setup.shown(for_template(chat.messages, setup.template, parse_json))
        text, ids = _render_and_encode(tokenizer, messages, setup.arguments, check_text)
        if setup.arguments.get("continue_final_message"):
            guide, reading = setup.for_reply(setup.markup.continuing(str(messages[-1]["content"])))
        else:
            guide, reading = setup.for_reply(setup.markup.after(text))
    except RecursionError:
        raise InvalidArgumentError("messages or tools are nested too deeply") from None
    id_seed = hashlib.sha256(text.encode()).digest() if repeats_ids else None
    has_short_ids = bool(setup.tools) and setup.template.wants_short_ids
    return ChatPrompt(ids, guide, setup.end_ids, reading, has_short_ids, id_seed)


def _render_and_encode(
    tokenizer: Tokenizer, messages: list[Message], arguments: dict[str, Any], check_text: Callable[[str], None] | None
) -> tuple[str, list[int]]:
    """Returns a chat's text and its tokens.

    Many templates fail on a tool that lacks an optional field, or on a past call that was cut short. So if rendering
    fails, it is tried once more with those mended.
    """
    rendered: list[str] = []

    def note_text(text: str) -> None:
        rendered.append(text)
        if check_text:
            check_text(text)

    try:
        ids = tokenizer.encode_chat(messages, note_text, **arguments)
    except InvalidArgumentError:
        tools = arguments["tools"]
        if rendered or not (tools or any("tool_calls" in each for each in messages)):
            raise
        mended = arguments | {"tools": tools and [with_all_fields(each) for each in tools]}
        ids = tokenizer.encode_chat(without_broken_arguments(messages), note_text, **mended)
    return rendered[0], ids


class _ChatSetup:
    """Decides how one chat's tools reach the model, and what its reply is held to."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, params: SamplingParams) -> None:
        self._chat, self._params = chat, params
        self._answer = guided_decoding_params(params)  # the caller's own guide, which shapes the answer
        tools = chat.callable_tools()
        self.tools = {tool.name: ToolSchema(tool, chat.mode == "required") for tool in tools}
        self.arguments: dict[str, Any] = {**chat.template_arguments, "tools": list(chat.tools) if tools else None}
        if self.arguments.get("continue_final_message"):
            self.arguments.setdefault("add_generation_prompt", False)
        self.template = template = tokenizer.chat_template(self.arguments)
        self._check(tools)
        has_guide = self._answer is not None or chat.max_reasoning_tokens is not None
        self._must_guide_calls = has_guide or chat.mode == "required" or any(tool.is_strict for tool in tools)

        own = Markup.of_model(template, getattr(tokenizer.tokenizer, "response_template", None))
        self.markup = markup = self._with_calls(own).for_tools(self.tools) if tools else own.without_calls()
        # A model that may choose to call in a format that is not its own must be told of it, and see past calls so.
        self._tells_format = markup.calls is not None and own.calls is None and chat.mode == "auto"
        self._tells_tools = bool(tools) and (self._tells_format or not template.shows_tools)
        if self._tells_tools:
            self.arguments |= {"tools": None, "chat_template": template.source}

        eos_id, added = tokenizer.tokenizer.eos_token_id, template.added_tokens
        self.end_ids: list[int] = [] if eos_id is None else [eos_id]
        if markup.calls:
            self.end_ids += [added[tag].id for tag in markup.calls.ends if tag in added]

    def shown(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with all that the template would not show of the tools, their calls and results."""
        template = self.template
        uses_tools = self._chat.tools or any(message["role"] in TOOL_ROLES for message in messages)
        if uses_tools and any("tool_calls" in message for message in messages):
            knows_no_tools = self._tells_format or not (template.shows_tools or template.shows_calls)
            if knows_no_tools or not template.shows_calls:
                messages = telling.with_calls_as_content(messages)
            if knows_no_tools or not template.shows_results:
                messages = telling.with_results_from_user(messages)
        if template.format and template.format.calls.is_whole_reply:
            messages = with_one_call_each(messages)
        if self._tells_tools:
            messages = telling.with_tools(messages, self._chat.tools, self.markup.calls or QWEN_CALLS, template)
        return messages

    def for_reply(self, markup: Markup) -> tuple[GuidedDecodingParams | None, Reading]:
        """Returns the reply's guide and how to read it, given the markup that is left after the prompt."""
        chat, answer, added_tokens = self._chat, self._answer, self.template.added_tokens
        # A regex or a grammar can describe calls itself, so it covers all that follows the reasoning.
        covers_calls = bool(self.tools and answer and answer.guide_type != GuideType.JSON_SCHEMA)
        # Beams take no guide, and a guide ends with EOS.
        is_free = self._params.beam_width > 1 or (self._params.ignore_eos and not self._must_guide_calls)
        guides_calls = bool(markup.calls) and not covers_calls and not is_free
        limits_reasoning = markup.reasoning and chat.max_reasoning_tokens is not None
        guide = answer
        if guides_calls or limits_reasoning or (answer and (markup.reasoning or markup.before_content)):
            guide = ReplyGuide(Lark(added_tokens), markup, chat, self.tools if guides_calls else {}, answer).build()
        reading = Reading(
            markup,
            added_tokens,
            self.tools,
            guides_calls=guides_calls,
            guides_answer=answer is not None and not covers_calls,
            max_calls=(math.inf if chat.parallel_tool_calls else 1) if self.tools else 0,
            shows_special_tokens=not self._params.skip_special_tokens,
        )
        return guide, reading

    def _with_calls(self, markup: Markup) -> Markup:
        """Returns a model's markup with the calls that this chat gets: its own, or Qwen's if we cannot use those."""
        if markup.calls is None:
            is_needed = self._must_guide_calls if CALLS in markup.fields else self._chat.tool_choice is not None
            if is_needed or not self.template.shows_tools:
                markup = markup.with_calls(QWEN_CALLS)
        has_free_text = self._answer is None and self._chat.mode == "auto"
        if markup.calls is QWEN_CALLS and has_free_text and not markup.fields.keys() & REASONING_KEYS:
            return markup.with_reasoning(THINK_TAGS, self.template)  # a call that it only thinks of must not be made
        return markup

    def _check(self, tools: list[Tool]) -> None:
        """Raises for a demand on the calls that the reply's guide or a beam search would make impossible to keep."""
        chat, answer = self._chat, self._answer
        is_forced, strict = chat.mode == "required", next((tool.name for tool in tools if tool.is_strict), None)
        if is_forced and answer and answer.guide_type != GuideType.JSON_SCHEMA:
            raise InvalidArgumentError(
                "tool_choice forces a call, so a regex, grammar or choice cannot shape the reply"
            )
        if self._params.beam_width > 1 and (is_forced or strict or chat.max_reasoning_tokens is not None):
            raise self._params.invalid("beam_width", "beams have no guide, so no forced or strict tool and no budget")
        if strict and answer and answer.guide_type != GuideType.JSON_SCHEMA:
            raise InvalidArgumentError(
                f"tools: {strict!r} is strict, and a regex, grammar or choice would shape its calls"
            )
