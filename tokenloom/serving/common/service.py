"""`Service`, the one object through which every protocol reaches the model."""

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

MAX_INLINE_SIZE = 4000  # characters or tokens, which take about a millisecond
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000


class Service:
    """Holds the executor, its tokenizer, and the limits that apply to all protocols.

    A handler gets token ids from `encode`, checks them with the `check_` methods, calls `make_generation` for each
    prompt, and reads the updates from `start_call`. A check takes the protocol's own name for a field, for its error.
    """

    tokenizer: Tokenizer

    def __init__(self, executor: AsyncExecutor, settings: Settings) -> None:
        self.executor, self.settings, self.metrics = executor, settings, Metrics(executor)
        self._refusal: str | None = "The model is still loading"  # why calls are refused, if they are
        self._threads = ThreadPoolExecutor(2, "tokenloom-text")

    async def start(self) -> None:
        """Starts the executor, and loads the tokenizer and the adapters. Until then, calls are refused."""
        tokenizer = asyncio.wrap_future(self._threads.submit(Tokenizer.load, self.settings.tokenizer))
        try:
            await self.executor.start()  # awaited first, since its error is the clearer if there is no such model
            await load_adapters(self.executor, self.settings.adapters)
            self.tokenizer, self._refusal = await tokenizer, None
        finally:
            tokenizer.cancel()

    def stop_taking_calls(self) -> None:
        self._refusal = "The server is shutting down"

    async def is_ready(self) -> bool:
        return self._refusal is None and await self.executor.can_enqueue_requests()

    @property
    def model(self) -> ModelInfo:
        """Returns the model's limits. It raises WorkerError while the server is loading or shutting down."""
        self.require_ready()
        return self.executor.model_info

    def require_ready(self) -> None:
        if self._refusal:
            raise WorkerError(self._refusal)

    def is_authorized(self, authorization: str) -> bool:
        """Whether a call with this Authorization header may go on."""
        if (key := self.settings.api_key) is None:
            return True
        scheme, _, given = authorization.partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work`, and does so on a thread if it is large, so that other clients' streams go on.

        `size` estimates the work, in characters or tokens to handle.
        """
        return work() if size <= MAX_INLINE_SIZE else await asyncio.wrap_future(self._threads.submit(work))

    async def encode(self, texts: Sequence[str]) -> list[list[int]]:
        self.require_ready()
        return await self.offload(sum(map(len, texts)), lambda: list(map(self.tokenizer.encode, texts)))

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

    def check_prompt(self, field: str, prompt: list[int], length_field: str, max_tokens: int | None) -> None:
        """Raises unless the prompt is valid, and fits the model together with `max_tokens`.

        The executor would lower a `max_tokens` that does not fit, but the protocols' clients expect an error.
        """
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
        lora = LoraConfig(self.settings.adapters[adapter].task_id) if adapter else None
        streaming = params.beam_width == 1 or streams_beams
        generation = Generation(
            self.tokenizer, self.model, prompt, params, streaming=streaming, lora=lora, overrides=overrides
        )
        # A huge guide is refused here, at the call's first prompt, before it is copied for each of the others.
        guide = guide_of(generation.request.guided_decoding_params)
        if guide and params.guided_json is not None:
            params.guided_json = guide.text  # so that the other prompts share this text
        return generation

    async def start_call(self, protocol: str, generations: list[Generation]) -> ClientCall:
        """Enqueues the generations, and returns the stream of their updates. `protocol` labels it in the metrics.

        It waits for the first update, so that a refusal is raised before any reply has begun.
        """
        self.require_ready()
        call = ClientCall(self.executor, self.metrics, protocol, generations)
        await call.wait_for_first()
        return call
