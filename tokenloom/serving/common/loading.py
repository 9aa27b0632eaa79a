"""Gets a model ready to be served: its executor, the adapters of `--lora`, its tokenizer and its sampling defaults."""

import asyncio
from typing import Any

from tokenloom.api.errors import ModelError, RequestError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.pooling import PoolingConfig
from tokenloom.api.request import Request
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.serving.common.settings import Settings
from tokenloom.text.generation_config import sampling_defaults
from tokenloom.text.tokenizer import Tokenizer


async def load_model(executor: AsyncExecutor, settings: Settings) -> tuple[Tokenizer, dict[str, Any]]:
    """Starts the executor with its adapters, and returns the tokenizer and the defaults for SamplingParams."""
    imports = asyncio.ensure_future(asyncio.to_thread(Tokenizer.preload, settings.source or settings.name))
    try:
        await executor.start()  # it fixes the revision, to which the tokenizer must belong
        await imports
    finally:
        imports.cancel()
    await load_adapters(executor, settings.adapters)  # not beside the imports, since it imports NumPy
    tokenizer = await asyncio.to_thread(_load_tokenizer, executor, settings)
    return tokenizer, sampling_defaults(executor.model_identity, settings.generation_config) | settings.defaults


async def load_adapters(executor: AsyncExecutor, adapters: dict[str, LoraConfig]) -> None:
    """Generates one token with each adapter, or embeds one if that is all that the model does.

    So a bad adapter stops the start, and later requests can name a good one by its task id alone.
    """
    for name, adapter in adapters.items():
        await executor.start()
        pooling = None if executor.model_info.can_generate else PoolingConfig()
        try:
            async for _ in executor.stream(Request([0], 1, lora_config=adapter, pooling_config=pooling)):
                pass
        except RequestError as error:
            raise ModelError(f"--lora {name}: {str(error).removeprefix('lora_config: ')}") from None


def _load_tokenizer(executor: AsyncExecutor, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer.load(settings.tokenizer or executor.model_identity or executor.model_info.name)
    tokenizer.parse_special_tokens = settings.parse_special_tokens
    if settings.chat_template is not None:
        tokenizer.use_chat_template(settings.chat_template)
    return tokenizer
