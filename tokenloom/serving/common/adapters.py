"""Loads the LoRA adapters that the operator has named with `--lora`."""

from tokenloom.api.errors import ModelError, RequestError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.pooling import PoolingConfig
from tokenloom.api.request import Request
from tokenloom.executor.async_executor import AsyncExecutor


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
