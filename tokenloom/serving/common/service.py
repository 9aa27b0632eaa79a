"""What every protocol is served from: the executor, its tokenizer, and the limits that hold for all."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenloom.api.errors import InvalidArgumentError, WorkerError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.api.validation import describe_bad_token_id
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.executor.intake import guide_of
from tokenloom.serving.common.adapters import load_adapters
from tokenloom.serving.common.call import ClientCall
from tokenloom.serving.common.metrics import Metrics
from tokenloom.serving.common.settings import Settings
from tokenloom.text.generation import Generation
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import decoder_input
from tokenloom.text.requests import NO_OVERRIDES, Overrides
from tokenloom.text.tokenizer import Tokenizer

T = TypeVar("T")

MAX_INLINE_SIZE = 4000  # characters or tokens: about a millisecond's work
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000


class Service:
    tokenizer: Tokenizer

    def __init__(self, executor: AsyncExecutor, settings: Settings) -> None:
        self.executor, self.settings, self.metrics = executor, settings, Metrics(executor)
        self._unready: str | None = "The model is still loading"
        self._threads = ThreadPoolExecutor(2, "tokenloom-text")

    async def start(self) -> None:
        tokenizer = asyncio.wrap_future(self._threads.submit(Tokenizer.load, self.settings.tokenizer))
        try:
            await self.executor.start()  # whose error is the clearer, if there is no such model
            await load_adapters(self.executor, self.settings.adapters)
            self.tokenizer, self._unready = await tokenizer, None
        finally:
            tokenizer.cancel()

    def stop_taking_calls(self) -> None:
        self._unready = "The server is shutting down"

    async def is_ready(self) -> bool:
        return self._unready is None and await self.executor.can_enqueue_requests()

    @property
    def model(self) -> ModelInfo:
        """Raises while there is none to call."""
        self.require_ready()
        return self.executor.model_info

    def require_ready(self) -> None:
        if self._unready:
            raise WorkerError(self._unready)

    def is_authorized(self, authorization: str) -> bool:
        if (key := self.settings.api_key) is None:
            return True
        scheme, _, given = authorization.partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Much text is handled on a thread, so that the streams go on."""
        return work() if size <= MAX_INLINE_SIZE else await asyncio.wrap_future(self._threads.submit(work))

    async def encode(self, texts: Sequence[str]) -> list[list[int]]:
        self.require_ready()
        return await self.offload(sum(map(len, texts)), lambda: list(map(self.tokenizer.encode, texts)))

    def check_rows(self, field: str, count: int) -> None:
        if not 0 < count <= self.settings.max_rows:
            raise InvalidArgumentError(
                f"{field} asks for {count} sequences; a call may have 1 to {self.settings.max_rows}"
            )

    def check_ids(self, field: str, ids: Sequence[int]) -> None:
        if fault := describe_bad_token_id(ids, self.executor.model_info.vocab_size):
            raise InvalidArgumentError(f"{field} {fault}")

    def check_prompt(self, field: str, prompt: list[int], length_field: str, max_tokens: int | None) -> None:
        """A prompt is never cut, and over the network neither is what is asked for."""
        model, length = self.model, len(prompt)
        used = len(decoder_input(model, prompt))
        if not (0 < length <= model.max_seq_len and used < model.max_seq_len):
            raise InvalidArgumentError(f"{field} has {length} tokens; it may have 1 to {model.max_seq_len - 1}")
        if max_tokens is not None and not 0 < max_tokens <= model.max_seq_len - used:
            raise InvalidArgumentError(
                f"{length_field}={max_tokens}: after the {length} tokens of {field}, "
                f"it may be 1 to {model.max_seq_len - used}"
            )
        self.check_ids(field, prompt)

    def generation(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: str | None = None,
        *,
        overrides: Overrides = NO_OVERRIDES,
        streams_beams: bool = False,
    ) -> Generation:
        """Streamed, so that the time to each token is known. Beams are not: each step would repeat them whole."""
        if len(stops := params.stop_strings) > MAX_STOPS or max(map(len, stops), default=0) > MAX_STOP_LENGTH:
            raise InvalidArgumentError(f"stop may have {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
        lora = LoraConfig(self.settings.adapters[adapter].task_id) if adapter else None
        streaming = params.beam_width == 1 or streams_beams
        generation = Generation(
            self.tokenizer, self.model, prompt, params, streaming=streaming, lora=lora, overrides=overrides
        )
        guide = guide_of(generation.request.guided_decoding_params)  # which refuses a huge one at the first prompt
        if guide and params.guided_json is not None:
            params.guided_json = guide.text  # the call's other prompts share it
        return generation

    async def call(self, protocol: str, generations: list[Generation]) -> ClientCall:
        """Returns once there is a first token, so that a refusal comes before any reply has begun."""
        self.require_ready()
        call = ClientCall(self.executor, self.metrics, protocol, generations)
        await call.wait_for_first()
        return call
