"""Three token streams that share one in-flight batch, on the caller's own event loop.

python examples/async_streams.py [MODEL]
"""

import asyncio
import sys

import tokenloom as tl


async def follow(executor: tl.AsyncExecutor, seed: int) -> None:
    request = tl.Request([1, 2, 3], max_tokens=8, sampling_config=tl.SamplingConfig(top_k=50, seed=seed))
    async for result in executor.stream(request):
        print(f"seed {seed}: {result.output_token_ids[0]}")


async def main(model: str) -> None:
    async with tl.AsyncExecutor(model) as executor:
        await asyncio.gather(*(follow(executor, seed) for seed in range(3)))


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"))
