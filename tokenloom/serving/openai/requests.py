"""The bodies of completions and chat completions, with vLLM's and TGI's additions."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.chats import ChatBody
from tokenloom.serving.common.sampling import SamplingBody
from tokenloom.text.chat.request import Chat, ToolChoice, effort_arguments

NumLikeliest = Annotated[int, Meta(ge=0, le=20)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Completion(SamplingBody, kw_only=True):
    """The body of `/v1/completions`."""

    prompt: str | list[str | int | list[int]] | None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    logprobs: NumLikeliest | None = None
    prompt_logprobs: NumLikeliest | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    best_of: int | None = None

    suffix: Any = None
    refused: ClassVar[tuple[str, ...]] = (*SamplingBody.refused, "suffix")

    def prompts(self) -> list[str] | list[list[int]]:
        """Returns the prompts as a list, in whichever of the four forms they were given."""
        if self.best_of not in (None, 1, self.n):
            raise UnsupportedError(f"best_of={self.best_of}: it must be 1 or n")
        given: list[Any] = self.prompt if isinstance(self.prompt, list) else [self.prompt or ""]
        if len(kinds := {type(each) for each in given}) > 1:
            raise InvalidArgumentError("prompt mixes texts, token ids and lists of those")
        return [given] if kinds <= {int} else given


class ChatCompletion(ChatBody, kw_only=True):
    """The body of `/v1/chat/completions`. Its messages and tools reach the template as the client wrote them."""

    messages: list[dict[str, Any]]
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: NumLikeliest | None = None
    prompt_logprobs: NumLikeliest | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None

    functions: Any = None
    function_call: Any = None
    tool_prompt: Any = None
    echo: Any = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None
    refused: ClassVar[tuple[str, ...]] = (
        *ChatBody.refused,
        *("functions", "function_call", "tool_prompt", "echo", "audio", "web_search_options", "moderation"),
    )

    def length_limit(self) -> tuple[str, int | None]:
        is_set = self.max_completion_tokens is not None
        return ("max_completion_tokens", self.max_completion_tokens) if is_set else super().length_limit()

    def decided_params(self) -> dict[str, Any]:
        return {"logprobs": self.top_logprobs or 0 if self.logprobs else None, "prompt_logprobs": self.prompt_logprobs}

    def to_chat(self) -> Chat:
        for number, message in enumerate(self.messages):
            role, content = message.get("role"), message.get("content")
            is_parts = isinstance(content, list) and all(isinstance(x, dict) and "type" in x for x in content)
            if not (isinstance(role, str) and (is_parts or isinstance(content, str | None))):
                raise InvalidArgumentError(f"messages[{number}]: expected a role, and a text or typed parts as content")
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidArgumentError("continue_final_message does not go with add_generation_prompt")
        names = "add_generation_prompt", "continue_final_message", "documents"
        arguments = {name: value for name in names if (value := getattr(self, name)) is not None}
        return Chat(
            self.messages,
            self.tools or (),
            ToolChoice.of(self.tool_choice or "auto"),
            self.parallel_tool_calls is not False,
            template_arguments=arguments | effort_arguments(self.reasoning_effort),
        )
