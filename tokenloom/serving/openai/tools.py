"""The tools that an OpenAI chat offers: what the template is shown, and how a call is forced."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.json_input import ValueBudget, parse
from tokenloom.serving.openai.tool_calls import OPENING_TAG, ForcedCallParser, TaggedCallParser, ToolCallParser, head_of
from tokenloom.text.guides import lark_json_object
from tokenloom.text.params import GUIDES, SamplingParams
from tokenloom.text.tokenizer import Tokenizer

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# Templates that have these, such as GLM-4.5's and Qwen3-Coder's, put markup between the tags and not JSON.
ARGUMENT_TAGS = "<arg_key>", "<parameter="


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"\A[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Invocation(Struct):
    name: str
    arguments: str = "{}"


class PastToolCall(Struct):
    """A tool call in an earlier message of the conversation."""

    function: Invocation
    id: str = ""

    def for_template(self, budget: ValueBudget) -> dict[str, Any]:
        """Returns the call as a chat template takes it, with the arguments as an object instead of JSON text."""
        try:
            arguments = parse((self.function.arguments or "{}").encode(), object, budget=budget)
        except InvalidArgumentError:
            arguments = self.function.arguments  # a call that was cut short
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


@dataclass(frozen=True)
class ToolOffer:
    """Holds the tools that the model is shown, and whether it must call one."""

    tools: list[Tool]
    is_forced: bool

    @classmethod
    def of(
        cls, tools: list[Tool], choice: str | Tool | None, tokenizer: Tokenizer, params: SamplingParams
    ) -> "ToolOffer | None":
        """Returns the offer for a `tool_choice`, or None if no tools are shown.

        It also changes `params`: a forced call gets its grammar, and with "auto" special tokens are kept in the text.
        """
        if choice == "none" or (not tools and choice in (None, "auto")):
            return None
        if choice in (None, "auto"):
            mentions = tokenizer.chat_template_mentions
            if not mentions(OPENING_TAG) or any(map(mentions, ARGUMENT_TAGS)):
                raise UnsupportedError(
                    f'tool_choice="auto" needs a chat template that uses {OPENING_TAG} tags around JSON, and this '
                    'model\'s does not: with these tools, set it to "required", "none" or a function'
                )
            params.skip_special_tokens = False  # the tags may be among them
            return cls(tools, is_forced=False)
        chosen = [tool for tool in tools if isinstance(choice, str) or tool.function.name == choice.function.name]
        if not chosen:
            raise InvalidArgumentError("tool_choice asks for a function that is not among the tools")
        if any(getattr(params, name) is not None for name in GUIDES):
            raise InvalidArgumentError("tool_choice forces a call, so response_format cannot shape the reply too")
        params.guided_grammar = _grammar([tool.function for tool in chosen])
        return cls(tools, is_forced=True)

    def for_template(self) -> Any:
        return msgspec.to_builtins(self.tools)

    def new_parser(self) -> ToolCallParser:
        return ForcedCallParser() if self.is_forced else TaggedCallParser()


def _grammar(functions: list[Function]) -> str:
    """Returns a grammar for one call of any of the functions.

    It is in Lark and not one JSON schema, so that each function's schema stays the root of its own `$ref`s.
    """
    rules = ["start: " + " | ".join(f'{json.dumps(head_of(x.name))} f{i} "}}"' for i, x in enumerate(functions))]
    for i, function in enumerate(functions):
        try:
            rules.append(f"f{i}: {lark_json_object(function.parameters or NO_PARAMETERS)}")
        except RecursionError:
            raise InvalidArgumentError(f"tools: the parameters of {function.name} are nested too deeply") from None
    return "\n".join(rules)
