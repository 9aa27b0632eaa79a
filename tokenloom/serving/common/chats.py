"""What the protocols share of a chat: its body, its way through the chat layer, and its reply as blocks."""

import inspect
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common import web
from tokenloom.serving.common.json_input import ValueBudget, parse
from tokenloom.serving.common.reply_size import TOKEN_BYTES
from tokenloom.serving.common.sampling import SamplingBody
from tokenloom.serving.common.service import Service
from tokenloom.text.chat.encoder import TEMPLATE_SETTINGS
from tokenloom.text.chat.parts import ToolCall
from tokenloom.text.chat.prompt import ChatPrompt, prepare_chat
from tokenloom.text.chat.request import Chat
from tokenloom.text.generation import Delta
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import Overrides


class ChatBody(SamplingBody, kw_only=True):
    """Holds what the body of any kind of chat has. A protocol's subclass translates its own fields."""

    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    include_reasoning: bool | None = None

    chat_template: Any = None  # a client must not supply a template to run
    add_special_tokens: Any = None
    refused: ClassVar[tuple[str, ...]] = (*SamplingBody.refused, "chat_template", "add_special_tokens")

    def to_chat(self) -> Chat:
        raise NotImplementedError

    def length_limit(self) -> tuple[str, int | None]:
        """Returns the name and the value of the field that limits the reply's tokens."""
        return "max_tokens", self.max_tokens

    def decided_params(self) -> dict[str, Any]:
        """Returns the fields of SamplingParams that the protocol has other names for."""
        return {}


B = TypeVar("B", bound=ChatBody)


async def read_chat(
    service: Service, data: bytes, kind: type[B], *, max_length: int | None = None
) -> tuple[B, SamplingParams, ChatPrompt]:
    """Reads a body, and renders its chat. The params have no `max_tokens` yet, since that must fit the prompt.

    A chat is refused as soon as it is seen to have over `max_length` tokens, which by default is the model's limit.
    """
    service.model.require_generation()
    budget = ValueBudget()  # the arguments of past tool calls are JSON too
    body = await web.read_json(service, data, kind, budget=budget)

    def prepare() -> tuple[B, SamplingParams, ChatPrompt]:
        params, chat = body.to_params(service, max_tokens=None, **body.decided_params()), body.to_chat()
        service.check_rows("n", params.n)
        chat = replace(chat, template_arguments={**chat.template_arguments, **_template_arguments(service, body)})
        if body.thinking_token_budget is not None:
            chat = replace(chat, max_reasoning_tokens=body.thinking_token_budget)
        num_kept = body.num_kept(service, body.length_limit()[1])
        prompt = prepare_chat(
            service.tokenizer,
            chat,
            params,
            check_text=None if num_kept else partial(service.refuse_if_long, "messages", limit=max_length),
            parse_json=lambda text: parse(text.encode(), object, budget=budget),
            repeats_ids=service.repeats_replies,
        )
        return body, params, replace(prompt, token_ids=prompt.token_ids[-num_kept:]) if num_kept else prompt

    return await service.pacer.offload(len(data), prepare)


def _template_arguments(service: Service, body: ChatBody) -> dict[str, Any]:
    """Returns the client's variables for the template. Of transformers' own arguments it may set only switches."""
    if not body.chat_template_kwargs:
        return {}
    reserved = {*inspect.signature(service.tokenizer.tokenizer.apply_chat_template).parameters, *TEMPLATE_SETTINGS}
    for name, value in body.chat_template_kwargs.items():
        if (name in reserved or name.endswith("_token")) and name != "documents" and not isinstance(value, bool):
            raise InvalidArgumentError(f"chat_template_kwargs.{name}={value!r:.100}: a client cannot set this")
    return body.chat_template_kwargs


@dataclass
class Block:
    """Holds a stretch of a reply that is all content, all reasoning, or one call."""

    index: int
    kind: str  # as a `Part` has it
    call: ToolCall | None
    texts: list[str] = field(default_factory=list)
    is_cut: bool = False  # whether the reply's length or a stop string has cut it short

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply:
    """Runs a chat with one reply, for a protocol that sends it as a row of blocks."""

    last: Delta  # once the reply has ended

    def __init__(self, service: Service, body: ChatBody, params: SamplingParams, prompt: ChatPrompt) -> None:
        if params.n > 1:
            raise UnsupportedError(f"n={params.n}: this route gives one reply")
        self._service, self._body, self._params, self._prompt = service, body, params, prompt
        self._adapter = service.adapter_of(body.model)
        self.model_name = self._adapter or service.settings.name
        self.num_given, self.num_generated = len(prompt.token_ids), 0

    async def start(self, protocol: str, max_tokens: int | None) -> None:
        """Checks the length, and starts the generation. A refusal is raised here, before any reply has begun."""
        service, params, ids = self._service, self._params, self._prompt.token_ids
        length_field = self._body.length_limit()[0]
        service.check_prompt("messages", ids, length_field, max_tokens)
        asked = f"{length_field}={max_tokens}"
        params.max_tokens = service.reply_limit.max_tokens(asked, max_tokens, TOKEN_BYTES, 0, max(1, params.min_tokens))
        generation = await service.build_generation(ids, params, self._adapter, Overrides(chat=self._prompt))
        self._call = await service.start_call(protocol, [generation])

    @property
    def num_cached(self) -> int:
        """How many of the given tokens the KV cache had. It is known once the reply has started."""
        return self._call.usage.num_cached_tokens

    async def steps(self) -> AsyncIterator[tuple[Literal["start", "grow", "stop"], Block]]:
        """Yields each block as it starts, whenever it has grown by its last text, and as it stops."""
        block: Block | None = None
        async for _, update in self._call:
            for delta in update.deltas:
                self.last, self.num_generated = delta, self.num_generated + len(delta.scored_tokens)
                for kind, text, call in delta.parts or ():
                    if kind == "reasoning" and self._body.include_reasoning is False:
                        continue
                    if block is None or (block.kind, block.call) != (kind, call):
                        if block:
                            yield "stop", block
                        yield "start", (block := Block(block.index + 1 if block else 0, kind, call))
                    block.texts.append(text)
                    yield "grow", block
        if block:
            block.is_cut = not self.last.ends_in_calls if block.call else self.last.finish_reason == "length"
            yield "stop", block
