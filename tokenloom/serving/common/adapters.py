"""The adapters that an operator offers."""

from tokenloom.api.errors import ModelError, RequestError
from tokenloom.api.extensions import LoraConfig
from tokenloom.api.request import Request
from tokenloom.executor.async_executor import AsyncExecutor


async def load_adapters(executor: AsyncExecutor, adapters: dict[str, LoraConfig]) -> None:
    """Runs a token through each, so that a bad one stops the start, and its task id is all that a request needs."""
    for name, adapter in adapters.items():
        try:
            async for _ in executor.stream(Request([0], 1, lora_config=adapter)):
                pass
        except RequestError as error:
            raise ModelError(f"--lora {name}: {str(error).removeprefix('lora_config: ')}") from None
