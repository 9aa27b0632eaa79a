"""The body of `/v1/messages`, and its blocks as the messages of a chat."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.chats import ChatBody
from tokenloom.serving.common.web import Json
from tokenloom.text.chat.request import Chat, ToolChoice, effort_arguments
from tokenloom.text.guide_fields import Guide


class ContentBlock(Struct):
    """One block of a message, with the fields of all the types that are taken."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def as_chat_tool(self) -> Json:
        fields = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        kind = "function" if self.type in (None, "custom") else self.type
        return {"type": kind, "function": {key: value for key, value in fields.items() if value is not None}}


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_tool_choice(self) -> ToolChoice:
        if self.type in ("any", "tool"):
            return ToolChoice("required", [self.name] if self.type == "tool" else None)
        return ToolChoice("none" if self.type == "none" else "auto")


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesBody(ChatBody, kw_only=True):
    """The body of `/v1/messages`, and of its `count_tokens`."""

    messages: list[Message]
    system: str | list[ContentBlock] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    container: Any = None
    mcp_servers: Any = None
    refused: ClassVar[tuple[str, ...]] = (*ChatBody.refused, "container", "mcp_servers")

    def __post_init__(self) -> None:
        if self.thinking and self.thinking.display == "omitted":
            self.include_reasoning = False

    def guides(self) -> list[Guide]:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        return super().guides() + [(where, "guided_json", each.schema) for where, each in formats.items() if each]

    def decided_params(self) -> dict[str, Any]:
        own = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return {"stop": own + self.stop_sequences} if self.stop_sequences else {}

    def to_chat(self) -> Chat:
        if not self.messages:
            raise InvalidArgumentError("messages is empty")
        messages = [{"role": "system", "content": _text_of("system", self.system)}] if self.system else []
        for number, message in enumerate(self.messages):
            messages += _as_chat_messages(f"messages[{number}]", message)
        arguments = effort_arguments(self.output_config.effort if self.output_config else None)
        if self.thinking:
            arguments["enable_thinking"] = self.thinking.type != "disabled"
        if messages[-1]["role"] == "assistant":  # the start of the reply, which the model goes on with
            if messages[-1]["content"]:
                arguments["continue_final_message"] = True
            elif messages[-1].keys() == {"role", "content"}:
                messages.pop()
        choice = self.tool_choice or Choice()
        return Chat(
            messages,
            [tool.as_chat_tool() for tool in self.tools or ()],
            choice.as_tool_choice(),
            not choice.disable_parallel_tool_use,
            self.thinking.budget_tokens if self.thinking else None,
            arguments,
        )


def _as_chat_messages(where: str, message: Message) -> list[Json]:
    """Returns a message in a chat's form. Each result of a tool is a message of its own, before the user's text."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, calls, thoughts, rest = list[Json](), list[Json](), list[str](), list[ContentBlock]()
    for block in message.content:
        match message.role, block.type:
            case "user", "tool_result":
                text = "Error: " * bool(block.is_error) + _text_of(where, block.content)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": text})
            case "assistant", "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            case "assistant", "thinking" | "redacted_thinking":
                thoughts.append(block.thinking)
            case _:
                rest.append(block)
    if results and not rest:
        return results
    optional = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    own = {"role": message.role, "content": _text_of(where, rest)}
    return [*results, own | {key: value for key, value in optional.items() if value}]


def _text_of(where: str, content: str | list[ContentBlock] | Json | None) -> str:
    if isinstance(content, dict):
        raise InvalidArgumentError(f"{where} has an object as content; expected a text or a list of blocks")
    if not isinstance(content, list):
        return content or ""
    if other := next((block for block in content if block.type != "text"), None):
        raise UnsupportedError(f"{where} has content of the type {other.type!r:.100}; only text is supported")
    return "\n".join(block.text for block in content)
