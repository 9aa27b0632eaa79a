"""`LLM`, which takes prompts and conversations, and returns text."""

import inspect
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any, Self, cast

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.enums import GuidedDecodingBackend
from tokenloom.api.errors import InvalidArgumentError, ModelError, ShutdownError, UnsupportedError
from tokenloom.api.extensions import GuidedDecodingConfig, LoraConfig
from tokenloom.api.pooling import PoolingConfig
from tokenloom.executor.async_executor import AsyncExecutor, ModelPath
from tokenloom.executor.executor import Executor
from tokenloom.executor.updates import WeightSource
from tokenloom.text import embeddings
from tokenloom.text.chat.prompt import prepare_chat
from tokenloom.text.chat.request import Chat
from tokenloom.text.generation import Generation
from tokenloom.text.params import SamplingParams
from tokenloom.text.requests import NO_OVERRIDES, Overrides, make_request
from tokenloom.text.result import GenerationResult, UpdateFuture
from tokenloom.text.tokenizer import Conversation, Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]  # the last has "prompt" or "prompt_token_ids"
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoraConfig | Sequence[LoraConfig | None] | None

DEFAULT_MAX_BEAM_WIDTH = 16
PROGRESS_DELAY_S = 2.0


class LLM:
    """Runs a model with its tokenizer. Any further keyword sets the field of `ExecutorConfig` with that name.

    `tensor_parallel_size` and `pipeline_parallel_size` set those of its `parallel_config`.
    What a chat's messages say stays text. With `parse_special_tokens`, special tokens in them are read as in a prompt.
    `chat_template` is the text of a template to use in the place of the model's own.
    """

    def __init__(
        self,
        model: ModelPath,
        executor_config: ExecutorConfig | None = None,
        *,
        tokenizer: Any = None,
        parse_special_tokens: bool = False,
        chat_template: str | None = None,
        **config_fields: Any,
    ) -> None:
        config = ExecutorConfig.copy_of("executor_config", executor_config or ExecutorConfig(DEFAULT_MAX_BEAM_WIDTH))
        config = config.with_keywords(config_fields, inspect.signature(LLM).parameters)
        named = _tokenizer_of(tokenizer) if tokenizer else None
        if named:
            use_tokenizer(config, named)
        # This process imports transformers while the worker's loads the model. Each takes seconds.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: Tokenizer.preload(os.fspath(model)))
            self.executor = Executor(model, executor_config=config)
        try:
            identity = self.executor.model_identity  # a launched rank that takes no part has none
            self.codec = named or Tokenizer.load(identity or os.fspath(model), config.revision)
            if chat_template is not None:
                self.codec.use_chat_template(chat_template)
        except BaseException:
            self.shutdown()
            raise
        self.codec.parse_special_tokens = parse_special_tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        self.executor.shutdown()

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, so that later prompts are computed afresh. Running generations go on unchanged."""
        self.executor.reset_prefix_cache()

    def update_weights(self, source: WeightSource) -> None:
        """Replaces the weights by a folder's, or by (name, tensor) pairs, once running generations have ended."""
        self.executor.update_weights(source)

    def sleep(self) -> None:
        """Lets running generations end, and gives back the memory of the weights and the KV cache until `wake_up`."""
        self.executor.sleep()

    def wake_up(self) -> None:
        self.executor.wake_up()

    @property
    def is_sleeping(self) -> bool:
        return self.executor.is_sleeping

    @property
    def tokenizer(self) -> Any:
        """Returns transformers' own tokenizer. `codec` is our `Tokenizer`, which wraps it."""
        return self.codec.tokenizer

    def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoraConfig | None = None,
    ) -> GenerationResult:
        """Starts a generation and returns at once. The result can be awaited, iterated or waited for."""
        return self._start(prompt, sampling_params, streaming, lora_request)[0]

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
    ) -> Any:
        """Returns a finished result for one prompt, or a list for a list. If one fails, the rest are cancelled."""
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        if not isinstance(prompts, Sequence | Mapping):
            raise InvalidArgumentError(f"prompts={reprlib.repr(prompts)}: expected text, token ids, or a list of those")
        if isinstance(prompts, str | Mapping) or (prompts and isinstance(prompts[0], Integral)):
            return self.generate([cast(Prompt, prompts)], sampling_params, False, lora_request=lora_request)[0]
        return self._generate_all(prompts, sampling_params, lora_request, use_tqdm)

    def chat_async(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoraConfig | None = None,
        **template_arguments: Any,
    ) -> GenerationResult:
        """Does what `generate_async` does, for one conversation, through the model's chat template."""
        return self._start(Chat.of(messages, template_arguments), sampling_params, streaming, lora_request)[0]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        **template_arguments: Any,
    ) -> Any:
        """Does what `generate` does, for one conversation or a list of them, through the model's chat template.

        `tools`, `tool_choice` and `parallel_tool_calls` are as OpenAI has them. Further keywords go to the template.
        """
        is_one = not (isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple))
        conversations = cast(Sequence[Conversation], [messages] if is_one else messages)
        chats = [Chat.of(each, template_arguments) for each in conversations]
        results = self._generate_all(chats, sampling_params, lora_request, use_tqdm and not is_one)
        return results[0] if is_one else results

    def embed(
        self,
        texts: embeddings.TextsOrIds,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoraConfig | None = None,
    ) -> embeddings.Floats:
        """Returns the embedding of one text as a NumPy vector, or those of a list as the rows of a matrix."""
        settings = {"prompt_name": prompt_name, "prompt": prompt, "truncate": truncate_prompt_tokens}
        options = PoolingConfig(dimensions, normalize)
        return embeddings.embed(self.executor, self.codec, texts, options, lora=lora_request, **settings)

    def score(
        self,
        query: embeddings.Texts,
        documents: embeddings.Texts,
        *,
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoraConfig | None = None,
    ) -> Any:
        """Returns how well one document answers a query, or a NumPy vector for a list, with one query or one each."""
        settings = {"use_activation": use_activation, "truncate": truncate_prompt_tokens, "lora": lora_request}
        return embeddings.score(self.executor, self.codec, query, documents, **settings)

    def _generate_all(
        self, prompts: Sequence[Any], given: Params, adapters: Adapters, use_tqdm: bool
    ) -> list[GenerationResult]:
        """Starts all prompts, and waits for them in the order of their ends, so that a failure shows at once."""
        from tqdm import tqdm

        calls = zip(
            prompts,
            for_each("sampling_params", given, prompts),
            for_each("lora_request", adapters, prompts),
            strict=True,
        )
        results: dict[Future[None], GenerationResult] = {}
        try:
            for prompt, params, lora in calls:
                result, done = self._start(prompt, params, False, lora)
                results[done] = result
            finished = as_completed(results)
            for done in tqdm(finished, total=len(results), unit="prompt", delay=PROGRESS_DELAY_S, disable=not use_tqdm):
                results[done].result()
        except BaseException:
            for result in results.values():
                result.abort()
            raise
        return list(results.values())

    def _start(
        self, prompt: Prompt | Chat, params: SamplingParams | None, streaming: bool, lora: LoraConfig | None
    ) -> tuple[GenerationResult, Future[None]]:
        """Enqueues a prompt. Returns its result, and a future that is done once the generation has ended."""
        params = SamplingParams.copy_of("sampling_params", params or SamplingParams())
        given = prompt if isinstance(prompt, Chat) else text_or_ids(prompt)
        generation = self._generation_of(given, params, streaming, lora)
        return self._enqueue(generation, partial(GenerationResult, prompt=given if isinstance(given, str) else None))

    def _generation_of(
        self, prompt: str | Sequence[int] | Chat, params: SamplingParams, streaming: bool, lora: LoraConfig | None
    ) -> Generation:
        """Tokenizes a prompt or a chat, and returns its generation, which is not yet enqueued."""
        overrides = NO_OVERRIDES
        if isinstance(prompt, Chat):
            self.executor.model_info.require_generation()
            chat = prepare_chat(self.codec, prompt, params, repeats_ids=True)
            prompt, overrides = chat.token_ids, Overrides(chat=chat)
        ids = self.codec.encode(prompt) if isinstance(prompt, str) else prompt
        if isinstance(prompt, str) and not ids:
            raise InvalidArgumentError(f"prompt={prompt!r} has no tokens")
        model = self.executor.model_info
        request = make_request(
            self.codec, model, cast(list[int], ids), params, streaming=streaming, lora=lora, overrides=overrides
        )
        return Generation(self.codec, request, params, overrides)

    def _enqueue(
        self, generation: Generation, new_result: Callable[..., GenerationResult]
    ) -> tuple[GenerationResult, Future[None]]:
        """Enqueues a generation's request, and starts the task that passes its updates on to a new result."""
        request_id, first = self.executor.enqueue_request(generation.request), UpdateFuture()
        done = self.executor.run_task(partial(_relay, generation, request_id, first))
        result = new_result(request_id, generation=generation, first=first, cancel=partial(self._cancel, request_id))
        return result, done

    def _cancel(self, request_id: int) -> None:
        with suppress(ShutdownError):
            self.executor.cancel_request(request_id)


def use_tokenizer(config: ExecutorConfig, tokenizer: Tokenizer) -> None:
    """Changes the config so that guides are compiled for this tokenizer, and not for the model's own."""
    guidance = config.guided_decoding_config or GuidedDecodingConfig(GuidedDecodingBackend.LLGUIDANCE)
    with suppress(ModelError):  # a tokenizer with no JSON form should fail only guided requests
        guidance.tokenizer_str = guidance.tokenizer_str or tokenizer.to_json()
    config.guided_decoding_config = guidance


def _tokenizer_of(given: Any) -> Tokenizer:
    """Returns the tokenizer of a folder or a hub id, or wraps one of transformers'."""
    if isinstance(given, str | os.PathLike):
        return Tokenizer.load(os.fspath(given))
    if not isinstance(given, Tokenizer) and not hasattr(given, "added_tokens_decoder"):
        raise InvalidArgumentError(f"tokenizer={reprlib.repr(given)}: expected a folder, a hub id or a tokenizer")
    return given if isinstance(given, Tokenizer) else Tokenizer(given)


def text_or_ids(prompt: Prompt) -> str | Sequence[int]:
    """Returns a prompt as it is, or what it holds if it is a dict. Of a dict that has both, the ids count."""
    if not isinstance(prompt, Sized):
        raise InvalidArgumentError(f"prompt={reprlib.repr(prompt)}: expected text or token ids")
    if not isinstance(prompt, Mapping):
        return prompt
    given = {key: value for key, value in prompt.items() if value is not None}
    if others := given.keys() - {"prompt", "prompt_token_ids"}:
        raise UnsupportedError(f"A prompt's {min(others)!r} is not supported, only 'prompt' or 'prompt_token_ids'")
    if not given:
        raise InvalidArgumentError(f"prompt={prompt!r}: expected the key 'prompt' or 'prompt_token_ids'")
    return cast(str | Sequence[int], given.get("prompt_token_ids", given.get("prompt")))


def for_each(name: str, given: Any, prompts: Sequence[Any]) -> Sequence[Any]:
    """Returns one value for each prompt, from a list of as many or from one value for all."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise InvalidArgumentError(f"{name} has {len(given)} entries for {len(prompts)} prompts")
    return given


async def _relay(generation: Generation, request_id: int, next_update: UpdateFuture, executor: AsyncExecutor) -> None:
    """Passes a generation's updates to its result, along the chain of futures.

    It runs on the executor's loop, so a stop string ends its sequence whether or not anybody is reading.
    """
    try:
        async for update in generation.updates(executor, request_id):
            next_update.set_result((update, following := UpdateFuture()))
            next_update = following
    except Exception as error:
        next_update.set_exception(error)
