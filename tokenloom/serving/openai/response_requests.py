"""The body of `/v1/responses`, and its items as the messages of a chat."""

from typing import Any, ClassVar

from msgspec import Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.chats import ChatBody
from tokenloom.serving.common.web import Json
from tokenloom.text.chat.request import Chat, ToolChoice, effort_arguments
from tokenloom.text.guide_fields import Guide, ResponseFormat

TEXT_PARTS = "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
STORED = "previous_response_id", "conversation", "prompt", "background"


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class Item(Struct):
    """One item of the input, with the fields of all the types that are taken."""

    type: str = "message"
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | list[Part] | None = None


class ResponseBody(ChatBody, kw_only=True):
    """The body of `/v1/responses`. Nothing is stored, so each call brings the whole conversation."""

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None

    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None
    moderation: Any = None
    refused: ClassVar[tuple[str, ...]] = (*ChatBody.refused, "top_logprobs", "moderation")

    def guides(self) -> list[Guide]:
        return super().guides() + (self.text.format.guides("text.format") if self.text and self.text.format else [])

    def length_limit(self) -> tuple[str, int | None]:
        is_unset = self.max_output_tokens is None and self.max_tokens is not None
        return super().length_limit() if is_unset else ("max_output_tokens", self.max_output_tokens)

    def to_chat(self) -> Chat:
        if name := next((name for name in STORED if getattr(self, name)), None):
            raise UnsupportedError(f"{name} is not supported: this server stores nothing, so send all of the input")
        if "message.output_text.logprobs" in (self.include or ()):
            raise UnsupportedError("include has message.output_text.logprobs, which only chat completions give")
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not items:
            raise InvalidArgumentError("input is empty")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for number, item in enumerate(items):
            _add_item(messages, f"input[{number}]", item)
        return Chat(
            messages,
            [_as_chat_tool(tool) for tool in self.tools or ()],
            ToolChoice.of(self.tool_choice or "auto"),
            self.parallel_tool_calls is not False,
            template_arguments=effort_arguments(self.reasoning.effort if self.reasoning else None),
        )


def _add_item(messages: list[Json], where: str, item: Item) -> None:
    """Adds an item to a chat. An assistant's reasoning, text and calls are three items, but one message."""

    def assistant_message(*later_keys: str) -> Json:
        """Returns the message that the item joins. It begins one if the last has another role, or a later key set."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later_keys)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    has_only_system = len(messages) == 1 and messages[0]["role"] in ("system", "developer")
    match item:
        case Item(type="message", role="assistant"):
            message = assistant_message("content")
            message["content"] = _text_of(where, item.content)
        case Item(type="message", role="system" | "developer") if has_only_system:
            messages[0]["content"] += "\n\n" + _text_of(where, item.content)  # many templates take only one
        case Item(type="message", role=str(role)):
            messages.append({"role": role, "content": _text_of(where, item.content)})
        case Item(type="reasoning"):
            if text := _text_of(where, item.content or item.summary):
                assistant_message("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        case Item(type="function_call", call_id=str(call_id), name=str(name)):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": item.arguments}}
            assistant_message().setdefault("tool_calls", []).append(call)
        case Item(type="function_call_output", call_id=str(call_id)):
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _text_of(where, item.output)})
        case Item(type="message" | "function_call" | "function_call_output"):
            raise InvalidArgumentError(f"{where}: this {item.type} lacks its role, call_id or name")
        case _:
            raise UnsupportedError(f"{where} has the type {item.type!r:.100}, which is not supported")


def _text_of(where: str, content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if part.type not in TEXT_PARTS), None):
        raise UnsupportedError(f"{where} has content of the type {other.type!r:.100}; only text is supported")
    return "\n".join(part.text or part.refusal for part in content)


def _as_chat_tool(tool: Json) -> Json:
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": tool.get("type", "function"), "function": function.get("function", function)}
