"""`Chat`, which holds what a caller asks of a chat, in no protocol's words."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.chat.content import Conversation

TOOL_NAME = re.compile(r"[\w.:-]{1,128}")

ToolMode = Literal["none", "auto", "required"]


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any]  # a JSON schema, which is empty if there are none
    is_strict: bool  # then what cannot be enforced of the schema is refused, and not let through

    @classmethod
    def of(cls, where: str, given: Any) -> "Tool":
        """Reads a tool in OpenAI's form for chats, which is also transformers'."""
        if isinstance(given, Mapping) and (kind := given.get("type")) not in (None, "function"):
            raise InvalidArgumentError(f"{where} has the type {reprlib.repr(kind)}; only functions are supported")
        function = given.get("function", given) if isinstance(given, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
            raise InvalidArgumentError(
                f"{where}={reprlib.repr(given)}: expected a function whose name is 1 to 128 letters, digits or _.:-"
            )
        if not isinstance(parameters := function.get("parameters") or {}, Mapping):
            raise InvalidArgumentError(f"{where}: parameters={reprlib.repr(parameters)}: expected a JSON schema")
        return cls(name, dict(parameters), bool(function.get("strict")))


class ToolChoice(NamedTuple):
    """Says whether the model must call a tool, and which it may."""

    mode: ToolMode
    names: list[str] | None = None  # None allows all

    @classmethod
    def of(cls, given: Any) -> "ToolChoice":
        """Reads OpenAI's `tool_choice`, in the form of chats or of Responses. TGI's may also be a bare name."""
        match given:
            case "none" | "auto" | "required":
                return cls(given)
            case {"allowed_tools": allowed}:
                return cls.of(allowed)
            case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                return cls(mode, [Tool.of("tool_choice", tool).name for tool in tools])
            case str():
                return cls("required", [given])
        return cls("required", [Tool.of("tool_choice", given).name])


@dataclass(frozen=True)
class Chat:
    """Holds a conversation, its tools, and the arguments of its template. Messages and tools are in OpenAI's form."""

    messages: Conversation
    tools: Sequence[Any] = ()
    tool_choice: ToolChoice | None = None  # None is "auto", but never changes how a template shows the tools
    parallel_tool_calls: bool = True
    max_reasoning_tokens: int | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, messages: Conversation, keywords: Mapping[str, Any]) -> "Chat":
        """Reads the keywords of `LLM.chat`. As in transformers, a tool may be a function with a docstring."""
        arguments = dict(keywords)
        tools, choice = arguments.pop("tools", None) or [], arguments.pop("tool_choice", None)
        if not isinstance(tools, list | tuple):
            raise InvalidArgumentError(f"tools={reprlib.repr(tools)}: expected a list")
        is_parallel = arguments.pop("parallel_tool_calls", None) is not False
        described = [_described(tool) if callable(tool) else tool for tool in tools]
        return cls(messages, described, choice and ToolChoice.of(choice), is_parallel, template_arguments=arguments)

    @property
    def mode(self) -> ToolMode:
        return self.tool_choice.mode if self.tool_choice else "auto"

    def callable_tools(self) -> list[Tool]:
        """Checks the tools and the choice, and returns the tools that the reply may call."""
        tools: dict[str, Tool] = {}
        for number, given in enumerate(self.tools):
            tool = Tool.of(f"tools[{number}]", given)
            if tools.setdefault(tool.name, tool) != tool:
                raise InvalidArgumentError(f"tools has two functions with the name {tool.name!r}")
        names = list(tools) if self.tool_choice is None or self.tool_choice.names is None else self.tool_choice.names
        if (name := next((name for name in names if name not in tools), None)) is not None:
            raise InvalidArgumentError(f"tool_choice asks for {name!r:.200}, which is not among the tools")
        if self.mode == "required" and not names:
            raise InvalidArgumentError("tool_choice requires a call, and there are no tools")
        return [] if self.mode == "none" else [tools[name] for name in dict.fromkeys(names)]


def _described(function: Any) -> Any:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # of several types, for a docstring or a type that it cannot read
        raise InvalidArgumentError(f"tools: {error}") from None


def effort_arguments(effort: str | None) -> dict[str, Any]:
    """Returns the template's arguments for an effort of reasoning. Some templates take that, and some only a switch."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
