"""A worker's life: it joins Dynamo's runtime, loads the model, serves, and withdraws."""

import argparse
import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dynamo.common.backend.health_check import build_health_check_payload
from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeArgGroup, DynamoRuntimeConfig
from dynamo.common.utils.graceful_shutdown import get_grace_period_seconds
from dynamo.common.utils.runtime import create_runtime, parse_endpoint
from dynamo.llm import KvEventPublisher
from dynamo.runtime import DistributedRuntime

from tokenloom.api.errors import TokenloomError, WorkerError
from tokenloom.bindings.dynamo.handler import Handler
from tokenloom.bindings.dynamo.kv_publisher import KvPublisher
from tokenloom.bindings.dynamo.load import report_load
from tokenloom.bindings.dynamo.options import WorkerOptions, require_decoder
from tokenloom.bindings.dynamo.registration import register_models
from tokenloom.bindings.dynamo.requests import RequestBuilder
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.text.tokenizer import Tokenizer

logger = logging.getLogger("tokenloom")

Load = Callable[[], Awaitable[tuple[Tokenizer, dict[str, Any]]]]

LAST_CHUNKS_S = 5.0  # for the last chunks, or the errors that move their requests, to reach the frontend


async def run_worker(executor: AsyncExecutor, options: WorkerOptions, load: Load) -> None:
    """Serves until SIGTERM, or raises once the ranks are lost for good. Requests that are still open then migrate.

    The executor must have KV cache events on. `load` starts it with its adapters, and returns the tokenizer and the
    sampling defaults. It is awaited after Dynamo's runtime is up, so that a fault of that shows at once.
    """
    with _blaming_dynamo():
        config = _config_from_environment()
        runtime, _ = create_runtime(
            config.discovery_backend, config.request_plane, config.event_plane, response_plane=config.response_plane
        )
    tokenizer, defaults = await load()
    require_decoder(executor.model_info)
    builder = RequestBuilder(tokenizer, executor.model_info, defaults, options.adapters)
    with _blaming_dynamo():
        await _serve(runtime, executor, builder, options, config)


def _config_from_environment() -> DynamoRuntimeConfig:
    """Returns Dynamo's settings, from the `DYN_` variables that its own workers read."""
    DynamoRuntimeArgGroup().add_arguments(parser := argparse.ArgumentParser(prog="Dynamo's environment"))
    config = DynamoRuntimeConfig.from_cli_args(parser.parse_args([]))
    config.validate()
    config.endpoint = ".".join(parse_endpoint(config.endpoint or f"{config.namespace}.backend.generate"))
    return config


async def _serve(
    runtime: DistributedRuntime,
    executor: AsyncExecutor,
    builder: RequestBuilder,
    options: WorkerOptions,
    config: DynamoRuntimeConfig,
) -> None:
    endpoint, log = runtime.endpoint(config.endpoint), await executor.get_kv_cache_event_manager()
    publisher = KvEventPublisher(
        endpoint,
        kv_block_size=log.tokens_per_block,
        enable_local_indexer=config.enable_local_indexer,  # from which a frontend that starts later learns the cache
        kv_state_endpoint=config.kv_state_endpoint,
    )
    handler = Handler(executor, builder, kv_publisher := KvPublisher(log, options.adapters))
    has_template = builder.tokenizer.has_chat_template or config.custom_jinja_template is not None
    await register_models(endpoint, executor, options, config, has_chats=has_template)

    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    probe = build_health_check_payload(bos_token_id=0)
    serving = asyncio.ensure_future(endpoint.serve_endpoint(handler.generate, health_check_payload=probe))
    beside = [
        asyncio.create_task(kv_publisher.run(publisher)),  # which ends when the ranks are lost
        asyncio.create_task(report_load(executor, endpoint, options.names[0], parse_endpoint(config.endpoint)[1])),
        asyncio.create_task(terminated.wait()),
    ]
    logger.info("Serving %s as Dynamo's worker %d", options.names[0], endpoint.connection_id())
    try:
        ended, _ = await asyncio.wait([serving, *beside], return_when=asyncio.FIRST_COMPLETED)
        await endpoint.unregister_endpoint_instance()
        if terminated.is_set():
            logger.info("Finishing the open requests")
            await asyncio.sleep(get_grace_period_seconds())  # until every frontend knows, more may come
            await handler.drain(options.drain_s)
        elif not await executor.can_enqueue_requests():
            await executor.wait_stopped()  # raises why the ranks are lost
        await asyncio.gather(*ended)
    finally:
        for task in beside:
            task.cancel()
        await executor.shutdown()
        runtime.shutdown()
        await asyncio.wait([serving], timeout=LAST_CHUNKS_S)


@contextmanager
def _blaming_dynamo() -> Iterator[None]:
    """Makes an error of ours from the plain exceptions of Dynamo's runtime, such as for an etcd that is down."""
    try:
        yield
    except TokenloomError:
        raise
    except Exception as error:
        raise WorkerError(f"Dynamo: {error}") from error
