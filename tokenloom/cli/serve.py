"""Serve a model to OpenAI, Anthropic, TGI and Triton clients, or to a router over IPC."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import uvloop

from tokenloom.api.config import ExecutorConfig
from tokenloom.bindings.ipc.server import IpcServer, max_connections
from tokenloom.cli import dynamo, serve_flags
from tokenloom.cli.serve_flags import configure
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.extras import has_extra, how_to_install, require_extra
from tokenloom.serving.common.descriptors import raise_limit_on_files
from tokenloom.serving.common.loading import load_adapters
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.common.throughput_log import log_throughput

logger = logging.getLogger("tokenloom")

GIL_SWITCH_S = 0.0005  # the loop waits this long for the GIL, many times a turn, while a thread works for a large call
ERROR_DRAIN_S = 2.0  # for the errors of lost workers to reach the clients
EXIT_S = 10.0  # for rank 0 to end the job after its drain


add_arguments = serve_flags.add_arguments


def main(args: argparse.Namespace) -> int:
    if args.api_key == "":
        args.error("the API key is empty")
    if args.dynamo:
        dynamo.refuse_other_flags(args)
    elif args.kv_events and args.ipc is None:
        args.error("argument --kv-events: it needs --ipc")
    elif args.port is None and args.grpc_port is None and args.ipc is None:
        args.port, args.grpc_port = _default_ports()
    if args.grpc_port is not None or args.triton_config:
        require_extra("serve", "--triton-config" if args.triton_config else "gRPC")
    if args.port is not None:
        require_extra("http", "HTTP")
    uvloop.run(_serve(args, *configure(args)))
    return 0


def _default_ports() -> tuple[int, int | None]:
    """Returns the ports of HTTP and gRPC. An install that has only HTTP's packages goes without gRPC."""
    if has_extra("http") and not has_extra("serve"):
        logger.info("Only HTTP is served. %s", how_to_install("serve", "gRPC"))
        return 8000, None
    require_extra("serve", "A server for HTTP and gRPC")
    return 8000, 8001


@asynccontextmanager
async def open_servers(
    args: argparse.Namespace, executor: AsyncExecutor, settings: Settings
) -> AsyncIterator[list[Any]]:
    """Listens where the flags say, starts the executor, and yields the servers: HTTP and gRPC's first, then IPC's."""
    servers, addresses = list[Any](), list[str]()
    start: Callable[[], Awaitable[None]] = partial(load_adapters, executor, settings.adapters)  # all that IPC needs
    raise_limit_on_files()
    async with AsyncExitStack() as stack:
        if args.port is not None or args.grpc_port is not None:
            from tokenloom.serving.common.service import Service
            from tokenloom.serving.server import NetworkServer

            service = Service(executor, settings)
            network = NetworkServer(service, args.host, args.port, args.grpc_port, max_connections() if args.ipc else 0)
            servers.append(await stack.enter_async_context(network))
            start, addresses = service.start, network.addresses
            logger.info("Listening for %s", ", ".join(addresses))
        if args.ipc:
            ipc = IpcServer(
                executor,
                args.ipc,
                tokenizer=args.tokenizer,
                adapters=settings.task_ids,
                prepare=start,
                kv_events=args.kv_events,
            )
            servers.append(await stack.enter_async_context(ipc))
            addresses = [*addresses, f"IPC on {args.ipc}"]
        else:
            await start()
        logger.info("Serving %s", ", ".join(addresses))
        yield servers


async def _serve(args: argparse.Namespace, config: ExecutorConfig, settings: Settings) -> None:
    """Serves until SIGTERM or until the workers are lost for good, and then lets the open calls end."""
    logger.info("Starting %s", args.model)
    executor = AsyncExecutor(args.model, config)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(executor.shutdown)
        if not executor.is_leader:  # under mpirun, the other ranks only follow
            await executor.start()
            return _outlast_the_leaders_drain(args.drain_seconds)
        stack.callback(asyncio.create_task(log_throughput(executor, args.log_interval_seconds)).cancel)
        if args.dynamo:
            return await dynamo.serve(args, executor, config, settings)
        servers = await stack.enter_async_context(open_servers(args, executor, settings))
        gc.freeze()  # a full collection would hold the loop while it walks all that has been imported
        sys.setswitchinterval(GIL_SWITCH_S)

        stopped = asyncio.ensure_future(executor.wait_stopped())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.cancel)
        await asyncio.wait([stopped])
        logger.info("Finishing the open requests")
        await asyncio.gather(
            *(each.drain(args.drain_seconds if stopped.cancelled() else ERROR_DRAIN_S) for each in servers)
        )
        return None if stopped.cancelled() else stopped.result()


def _outlast_the_leaders_drain(drain_s: float) -> None:
    """Has SIGTERM end this rank late. Launchers send it to all ranks, and the open calls need every one."""
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, drain_s + EXIT_S, os._exit, 128 + signal.SIGTERM)
