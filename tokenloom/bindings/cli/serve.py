"""Serve a model to other programs."""

import argparse
import asyncio
import logging
import signal
from pathlib import Path

import uvloop

from tokenloom.api.config import ExecutorConfig, KvCacheConfig
from tokenloom.bindings.cli.options import add_model_arguments, config_fields, positive
from tokenloom.bindings.ipc.server import IpcServer
from tokenloom.bindings.text.llm import DEFAULT_MAX_BEAM_WIDTH
from tokenloom.executor.async_executor import AsyncExecutor

logger = logging.getLogger("tokenloom")

SIZES = "max_batch_size", "max_num_tokens", "max_seq_len", "max_beam_width", "max_queue_size"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--ipc", metavar="PATH", type=Path, required=True, help="a Unix socket for a router")
    parser.add_argument("--tokenizer", metavar="NAME", help="a hub id or a folder (default: the model's)")
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="N", type=positive, help="as in ExecutorConfig")
    parser.add_argument("--kv-cache-tokens", metavar="N", type=positive, help="(default: from the free memory)")
    parser.add_argument("--max-restarts", metavar="N", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--drain-seconds", metavar="S", type=float, default=30, help="after SIGTERM (default: 30)")
    parser.set_defaults(max_beam_width=DEFAULT_MAX_BEAM_WIDTH)


def main(args: argparse.Namespace) -> int:
    fields = config_fields(args) | {name: getattr(args, name) for name in (*SIZES, "max_restarts")}
    uvloop.run(_serve(args, ExecutorConfig(kv_cache_config=KvCacheConfig(max_tokens=args.kv_cache_tokens), **fields)))
    return 0


async def _serve(args: argparse.Namespace, config: ExecutorConfig) -> None:
    logger.info("Starting %s", args.model)
    executor = AsyncExecutor(args.model, config)
    try:
        if not executor.is_leader:  # under mpirun, the other ranks only follow
            return await executor.start()
        async with IpcServer(executor, args.ipc, tokenizer=args.tokenizer) as server:
            logger.info("Serving IPC on %s", args.ipc)
            await _until_told_to_stop(executor)
            logger.info("Finishing the open requests")
            await server.drain(args.drain_seconds)
    finally:
        await executor.shutdown()


async def _until_told_to_stop(executor: AsyncExecutor) -> None:
    """Raises if the workers are lost first."""
    stopped = asyncio.ensure_future(executor.wait_stopped())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.cancel)
    await asyncio.wait([stopped])
    if not stopped.cancelled():
        stopped.result()
