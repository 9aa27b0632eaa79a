"""`Service`, the one object through which every protocol reaches the model."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from tokenloom.api.errors import InvalidArgumentError, WorkerError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.validation import describe_bad_token_id
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.intake import MAX_GUIDE_BYTES, guide_of
from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.errors import ContextLengthError, NotFoundError
from tokenloom.serving.common.lengths import LengthGauge
from tokenloom.serving.common.loading import load_model
from tokenloom.serving.common.metrics import Metrics
from tokenloom.serving.common.pacing import Pacer
from tokenloom.serving.common.reply_size import ReplyLimit
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.common.usage import Accounts, Usage
from tokenloom.text.generation import Generation
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt, decoder_input
from tokenloom.text.requests import NO_OVERRIDES, Overrides, make_request
from tokenloom.text.tokenizer import Tokenizer

MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
MAX_COUNTED = 2**17  # or twice the model's length: clients count tokens to learn how far a text is over that
BASE_MODEL_NAMES = None, "", "tgi", "dummy"  # Hugging Face's clients send the last two to a server of one model


class Service:
    """Holds the executor, its tokenizer, and the limits that apply to all protocols.

    A handler gets token ids from `encode`, checks them with the `check_` methods and `reply_limit`, calls
    `make_generation` for each prompt, and reads the updates from `start_call`. A check takes the protocol's own name
    for a field, for its error.
    """

    tokenizer: Tokenizer
    gauge: LengthGauge
    # Whether the same call always gets the same reply: the same ids for its tool calls, and no word of cache hits.
    repeats_replies = False

    def __init__(self, executor: AsyncExecutor, settings: Settings) -> None:
        self.executor, self.settings, self.metrics = executor, settings, Metrics(executor, settings)
        self._accounts = Accounts(self.metrics)
        if not self.repeats_replies:
            executor.load_meter.start_listeners.append(self._accounts.note_start)
        self.is_draining = False
        self._refusal: str | None = "The model is still loading"  # why calls are refused, if they are
        self.pacer, self.reply_limit = Pacer(), ReplyLimit(settings.max_reply_bytes)

    async def start(self) -> None:
        """Starts the executor, and loads the tokenizer and the adapters. Until then, calls are refused."""
        tokenizer, defaults = await load_model(self.executor, self.settings)
        await asyncio.to_thread(self._use_tokenizer, tokenizer)
        self.settings = replace(self.settings, defaults=defaults)
        self._refusal = None

    def _use_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Takes the tokenizer, and does the slow work that the first call would otherwise wait for."""
        tokenizer.warm_up_chats()
        self.tokenizer, self.gauge = tokenizer, LengthGauge(tokenizer)

    def stop_taking_calls(self) -> None:
        self._refusal, self.is_draining = "The server is shutting down", True

    async def is_ready(self) -> bool:
        return self._refusal is None and await self.executor.can_enqueue_requests()

    @property
    def model(self) -> ModelInfo:
        """Returns the model's limits. It raises WorkerError while the server is loading or shutting down."""
        self.require_ready()
        return self.executor.model_info

    @property
    def max_counted(self) -> int:
        """Returns the most tokens that a text may have in a call that only counts or lists them."""
        return max(MAX_COUNTED, 2 * self.model.max_seq_len)

    def require_ready(self) -> None:
        if self._refusal:
            raise WorkerError(self._refusal)

    def is_authorized(self, authorization: str, api_key: str = "") -> bool:
        """Whether a call with these Authorization and x-api-key headers may go on."""
        if (key := self.settings.api_key) is None:
            return True
        scheme, _, bearer = authorization.partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", api_key
        return any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given)

    def adapter_of(self, model: str | None) -> str | None:
        """Returns the adapter that a call's `model` names, or None if it names the base model."""
        if model in self.settings.adapters:
            return model
        if model not in (*self.settings.names, *BASE_MODEL_NAMES):
            known = [*self.settings.names, *self.settings.adapters]
            raise NotFoundError(f"model={model!r:.200} does not exist; this server has {known}")
        return None

    def lora_of(self, adapter: str | None) -> LoraConfig | None:
        """Returns what a request takes for one of the server's adapters, which has been loaded at the start."""
        return LoraConfig(self.settings.adapters[adapter].task_id) if adapter else None

    async def encode(
        self, texts: Sequence[str], field: str = "prompt", keep_last: int | None = None
    ) -> list[list[int]]:
        """Returns the tokens of each prompt, or its last `keep_last`. One that is too long is refused by its start."""
        prompts = []
        for text in texts:
            prompts.append(await self.tokenize(text, field, keep_last))
            self.check_length(field, len(prompts[-1]))
        return prompts

    async def tokenize(self, text: str, field: str, keep_last: int | None, *, is_bare: bool = False) -> list[int]:
        """Encodes one text, and refuses it only if it is far too long. A bare one gets no special tokens around it."""

        def tokenize() -> list[int]:
            encode = self.tokenizer.encode_plainly if is_bare else self.tokenizer.encode
            if keep_last:
                return encode(self.gauge.tail(text, keep_last))[-keep_last:]
            self.refuse_if_long(field, text)
            return encode(text)

        self.require_ready()
        return await self.pacer.offload(len(text), tokenize)

    async def decode_prompt(self, tokens: list[int]) -> str:
        """Returns the text that the tokens make at the start of a text, with their special tokens."""
        return await self.pacer.offload(len(tokens), partial(self.tokenizer.decode_prompt, tokens))

    def refuse_if_long(self, field: str, text: str, limit: int | None = None) -> None:
        """Raises if a text surely has more tokens than the limit, which by default is the model's."""
        longest = self.executor.model_info.max_seq_len
        if self.gauge.exceeds(text, limit := limit or longest):
            raise ContextLengthError(f"{field} has over {limit} tokens; it may have 1 to {limit - 1}", longest)

    def check_length(self, field: str, length: int) -> None:
        """Raises unless a prompt may have this many tokens. One that the model continues must leave room for that."""
        model = self.executor.model_info
        if not 0 < length <= model.max_seq_len - continues_prompt(model):
            why = f"{field} has {length} tokens; it may have 1 to {model.max_seq_len - 1}"
            raise ContextLengthError(why, model.max_seq_len) if length else InvalidArgumentError(why)

    def check_rows(self, field: str, count: int) -> None:
        """Raises unless one call may have this many sequences and beams."""
        if not 0 < count <= self.settings.max_rows:
            raise InvalidArgumentError(
                f"{field} asks for {count} sequences; a call may have 1 to {self.settings.max_rows}"
            )

    def check_ids(self, field: str, ids: Sequence[int]) -> None:
        """Raises unless all the ids are in the vocabulary."""
        if fault := describe_bad_token_id(ids, self.executor.model_info.vocab_size):
            raise InvalidArgumentError(f"{field} {fault}")

    def room_after(self, prompt: list[int]) -> int:
        """Returns how many tokens the model can generate for this prompt."""
        return self.model.max_seq_len - len(decoder_input(self.model, prompt))

    def check_prompt(self, field: str, prompt: list[int], length_field: str, max_tokens: int | None) -> None:
        """Raises unless the prompt is valid, and fits the model together with `max_tokens`.

        The executor would lower a `max_tokens` that does not fit, but the protocols' clients expect an error.
        """
        self.model.require_generation()
        self.check_length(field, len(prompt))
        room = self.room_after(prompt)
        if max_tokens is not None and not 0 < max_tokens <= room:
            why = f"{length_field}={max_tokens}: after the {len(prompt)} tokens of {field}, it may be 1 to {room}"
            raise ContextLengthError(why, self.model.max_seq_len) if max_tokens > 0 else InvalidArgumentError(why)
        self.check_ids(field, prompt)

    def make_generation(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: str | None = None,
        *,
        overrides: Overrides = NO_OVERRIDES,
        streams_beams: bool = False,
    ) -> Generation:
        """Returns the generation for one prompt, not yet started. `adapter` is the name of one of the server's.

        Its request is streamed even if the reply is not, so that the metrics see each token's time. A beam search is
        streamed only with `streams_beams`, because each step repeats the beams whole. A schema in
        `params.guided_json` is replaced with its text.
        """
        if len(stops := params.stop_strings) > MAX_STOPS or max(map(len, stops), default=0) > MAX_STOP_LENGTH:
            raise InvalidArgumentError(f"stop may have {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
        if isinstance(params.guided_json, dict) and len(text := _json_of(params.guided_json)) > MAX_GUIDE_BYTES:
            params.guided_json = text  # it is refused below, and the builder would take ten times as long to write it
        lora = self.lora_of(adapter)
        streaming = params.beam_width == 1 or streams_beams
        request = make_request(
            self.tokenizer, self.model, prompt, params, streaming=streaming, lora=lora, overrides=overrides
        )
        # A huge guide is refused here, at the call's first prompt, before it is copied for each of the others.
        guide = guide_of(request.guided_decoding_params)
        if guide and params.guided_json is not None and not overrides.chat:
            params.guided_json = guide.text  # so that the other prompts share this text
        return Generation(self.tokenizer, request, params, overrides)

    async def build_generation(
        self, prompt: list[int], params: SamplingParams, adapter: str | None, overrides: Overrides
    ) -> Generation:
        """Does what `make_generation` does, on a thread if the prompt or the params' lists are long."""
        lists = params.logit_bias, params.allowed_token_ids, params.guided_choice
        size = len(prompt) // 8 + sum(len(each or ()) for each in lists) + 256 * len(params.bad_words or ())
        return await self.pacer.offload(
            size, partial(self.make_generation, prompt, params, adapter, overrides=overrides)
        )

    async def start_call(self, protocol: str, generations: list[Generation]) -> ClientCall:
        """Enqueues the generations, and returns the stream of their updates. `protocol` labels it in the metrics.

        It waits for the first update, so that a refusal is raised before any reply has begun.
        """
        self.require_ready()
        num_prompt_tokens = sum(len(each.prompt) for each in generations)
        usage = self.open_usage(protocol, generations[0].request.lora_config, num_prompt_tokens)
        call = ClientCall(self.executor, usage, self.pacer, generations)
        await call.wait_for_first()
        return call

    def open_usage(self, protocol: str, lora: LoraConfig | None, num_prompt_tokens: int) -> Usage:
        """Begins to count a call that is about to reach the executor. `start_call` does so by itself."""
        adapters = (name for name, task_id in self.settings.task_ids.items() if lora and task_id == lora.task_id)
        return Usage(self._accounts, protocol, next(adapters, self.settings.name), num_prompt_tokens)


def _json_of(schema: dict[str, Any]) -> str:
    with suppress(RecursionError):  # the builder reports it
        return msgspec.json.encode(schema).decode()
    return ""
