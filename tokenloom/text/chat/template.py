"""Finds out what a chat template can do, by rendering small chats with it."""

from functools import cached_property
from typing import Any

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.chat.content import Conversation, Render, in_parts
from tokenloom.text.chat.control_tokens import LOOKED_UP
from tokenloom.text.chat.formats import format_of
from tokenloom.text.chat.lark import AddedToken

GREETING = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOL = {"type": "function", "function": {"name": "probed_tool", "description": "A tool", "parameters": PARAMETERS}}
SHORT_ID, LONG_ID = "a1b2c3d4e", "call_0123456789abcdef"


class Template:
    """Holds one chat template's source, the format of the replies that go with it, and what it shows of a chat."""

    def __init__(self, tokenizer: Any, render: Render, source: str) -> None:
        self.source, self.format = source, format_of(source)
        self._render, self._words = render, set(LOOKED_UP.findall(source))
        self.added_tokens = {x.content: AddedToken(i, x.special) for i, x in tokenizer.added_tokens_decoder.items()}
        # Those of some multimodal models lose a content that is one text.
        as_text, as_parts = (self._try(messages) for messages in (GREETING, in_parts(GREETING)))
        self.reads_only_parts = "Hello" not in as_text and "Hello" in as_parts

    def looks_up(self, word: str) -> bool:
        """Whether the source names a role, a key or a type of part."""
        return word in self._words

    @cached_property
    def shows_system(self) -> bool:
        return "probed_system" in self._text_of([{"role": "system", "content": "probed_system"}, *GREETING])

    @cached_property
    def shows_tools(self) -> bool:
        return "probed_tool" in self._text_of(GREETING, tools=[TOOL])

    @cached_property
    def shows_calls(self) -> bool:
        return any(word in self._after_a_usual_call for word in ("probed_call", "probed_value"))

    @cached_property
    def shows_results(self) -> bool:
        return "probed_result" in self._after_a_usual_call

    @cached_property
    def wants_short_ids(self) -> bool:
        """Whether it refuses a call's id unless that has nine letters and digits, as Mistral's do."""
        return bool(self._after_a_usual_call) and not self._after_a_call(LONG_ID)

    @cached_property
    def _after_a_usual_call(self) -> str:
        return self._after_a_call(SHORT_ID)

    def _after_a_call(self, call_id: str) -> str:
        function = {"name": "probed_call", "arguments": {"key": "probed_value"}}
        calls = [{"id": call_id, "type": "function", "function": function}]
        result = {"role": "tool", "tool_call_id": call_id, "content": "probed_result"}
        messages: Conversation = [*GREETING, {"role": "assistant", "content": "", "tool_calls": calls}, result]
        return self._text_of(messages, tools=[TOOL])

    def _text_of(self, messages: Conversation, **arguments: Any) -> str:
        return self._try(in_parts(messages) if self.reads_only_parts else messages, **arguments)

    def _try(self, messages: Conversation, **arguments: Any) -> str:
        """Returns a chat's text, or "" if the template refuses the chat."""
        arguments |= {"chat_template": self.source, "add_generation_prompt": True}
        try:
            return self._render(messages, arguments)
        except InvalidArgumentError:
            return ""
