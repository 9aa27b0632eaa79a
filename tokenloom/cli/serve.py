"""Serve a model to OpenAI, Anthropic, TGI and Triton clients, or to a router over IPC."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig, SchedulerConfig
from tokenloom.api.enums import CapacitySchedulerPolicy
from tokenloom.api.extensions import LoraConfig, PeftCacheConfig
from tokenloom.bindings.ipc.server import IpcServer, max_connections
from tokenloom.cli import dynamo
from tokenloom.cli.options import add_model_arguments, add_text_arguments, config_fields, positive
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.extras import has_extra, how_to_install, require_extra
from tokenloom.serving.common.adapters import load_adapters
from tokenloom.serving.common.descriptors import raise_limit_on_files
from tokenloom.serving.common.settings import Settings
from tokenloom.serving.common.throughput_log import log_throughput
from tokenloom.text.llm import DEFAULT_MAX_BEAM_WIDTH, use_tokenizer
from tokenloom.text.tokenizer import Tokenizer

logger = logging.getLogger("tokenloom")

SIZES = {  # fields of ExecutorConfig, each with its default and its help
    "max_batch_size": (None, "sequences that run at once (default: 256)"),
    "max_num_tokens": (None, "in a step (default: 512, or 8192 on a GPU)"),
    "max_seq_len": (None, "prompt and output together (default: the model's)"),
    "max_beam_width": (DEFAULT_MAX_BEAM_WIDTH, "of a beam search"),
    "max_queue_size": (1024, "requests that wait for the batch"),
}
LIMITS = {  # fields of Settings
    "max_body_bytes": "of one request",
    "max_upload_bytes": "of the bodies of a port's open calls together",
    "max_reply_bytes": "at 8 for a token, 32 for a number in a tensor and 64 for a log prob",
    "max_rows": "sequences in a call",
    "max_connections": "HTTP and gRPC together",
    "client_timeout_seconds": "to send a request, or to read more of a reply",
}
GIL_SWITCH_S = 0.0005  # the loop waits this long for the GIL, many times a turn, while a thread works for a large call
KV_EVENTS_KEPT = 2**14  # a subscriber that falls further behind gets a snapshot
ERROR_DRAIN_S = 2.0  # for the errors of lost workers to reach the clients
EXIT_S = 10.0  # for rank 0 to end the job after its drain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--tokenizer", metavar="NAME", help="a hub id or a folder (default: the model's)")
    parser.add_argument(
        "--served-model-name",
        metavar="NAME",
        nargs="+",
        action="extend",
        help="what clients call the model; replies, metrics and the log have the first (default: MODEL)",
    )
    add_text_arguments(parser)
    parser.add_argument(
        "--lora", metavar="NAME=PATH", action="append", default=[], help="offer a PEFT adapter; may be repeated"
    )

    add = parser.add_argument_group(
        "where", "With no port, socket or --dynamo, HTTP is on 8000 and gRPC on 8001."
    ).add_argument
    add("--port", metavar="N", type=int, help="for HTTP (default: 8000, or none beside --grpc-port or --ipc)")
    add("--grpc-port", metavar="N", type=int, help="(default: 8001, or none beside --port or --ipc)")
    add("--ipc", metavar="PATH", type=Path, help="a Unix socket for a router")
    add("--kv-events", action="store_true", help="let IPC's clients follow the KV cache, with everyone's tokens")
    add("--dynamo", action="store_true", help="be a worker of NVIDIA Dynamo, and open no server")
    parser.set_defaults(default_of=parser.get_default)  # by which a worker tells the flags that it must refuse
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--api-key", metavar="KEY", default=os.environ.get("TOKENLOOM_API_KEY"), help="(default: $TOKENLOOM_API_KEY)")
    add("--allowed-origins", metavar="ORIGIN", nargs="+", action="extend", help="web pages that may call it, or *")

    add = parser.add_argument_group("monitoring").add_argument
    add("--public-metrics", action="store_true", help="answer /metrics without the API key")
    add("--log-interval-seconds", metavar="N", type=positive, default=10, help="between two lines of throughput")

    add = parser.add_argument_group("defaults", "For what a request leaves unset, except over IPC.").add_argument
    add("--top-k", metavar="K", type=int, help="(default: all tokens)")
    add("--top-p", metavar="P", type=float, help="(default: 1)")
    add("--temperature", metavar="T", type=float, help="(default: 1 where the protocol samples)")
    add("--triton-config", metavar="FILE", type=Path, help="a FasterTransformer config.pbtxt; flags override it")

    add = parser.add_argument_group("limits").add_argument
    limits = {name: (getattr(Settings, name), meaning) for name, meaning in LIMITS.items()}
    for name, (default, meaning) in (SIZES | limits).items():
        add(f"--{name.replace('_', '-')}", metavar="N", type=positive, default=default, help=meaning)
    add("--kv-cache-tokens", metavar="N", type=positive, help="(default: from the free memory)")
    add(
        "--capacity-policy",
        choices=["max_utilization", "guaranteed_no_evict"],
        default="max_utilization",
        help="whether a request starts once its prompt fits the KV cache, or its whole length (default: %(default)s)",
    )
    add("--max-lora-rank", metavar="N", type=positive, default=64, help="(default: %(default)s)")
    add("--max-restarts", metavar="N", type=int, default=3, help="(default: %(default)s)")
    add("--drain-seconds", metavar="S", type=float, default=30, help="after SIGTERM (default: %(default)s)")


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


def configure(args: argparse.Namespace) -> tuple[ExecutorConfig, Settings]:
    """Returns the executor's config and the server's settings that the flags describe."""
    fields = config_fields(args) | {name: getattr(args, name) for name in (*SIZES, "max_restarts")}
    config = ExecutorConfig(kv_cache_config=KvCacheConfig(max_tokens=args.kv_cache_tokens), **fields)
    config.kv_cache_config.event_buffer_max_size = KV_EVENTS_KEPT if args.kv_events or args.dynamo else 0
    config.scheduler_config = SchedulerConfig(CapacitySchedulerPolicy[args.capacity_policy.upper()])
    config.peft_cache_config = PeftCacheConfig(max_adapter_size=args.max_lora_rank)
    defaults = {name: value for name in ("top_k", "top_p", "temperature") if (value := vars(args)[name]) is not None}
    fastertransformer_alias = None
    if args.triton_config:
        from tokenloom.serving.kserve.config import FasterTransformerConfig

        fastertransformer_alias, tp_size, pp_size, file_defaults = FasterTransformerConfig.read(args.triton_config)
        defaults = file_defaults | defaults
        tp_size, pp_size = args.tp or tp_size, args.pp or pp_size
        config.parallel_config = ParallelConfig(tensor_parallel_size=tp_size, pipeline_parallel_size=pp_size)
    limits = {name: getattr(args, name) for name in LIMITS}
    limits["max_upload_bytes"] = max(args.max_upload_bytes, args.max_body_bytes)  # a legal body always fits
    if args.tokenizer:
        use_tokenizer(config, Tokenizer.load(args.tokenizer))
    name, *aliases = names = list(dict.fromkeys(args.served_model_name or [args.model]))
    if args.served_model_name and "" in names:
        args.error("argument --served-model-name: a name is empty")
    return config, Settings(
        name,
        args.tokenizer,
        fastertransformer_alias,
        defaults,
        args.api_key,
        args.max_queue_size,
        adapters=_adapters(args, names),
        parse_special_tokens=args.parse_special_tokens,
        chat_template=args.chat_template,
        generation_config=args.generation_config,
        allowed_origins=tuple(origin.rstrip("/") for origin in args.allowed_origins or ()),
        aliases=tuple(aliases),
        source=args.model,
        public_metrics=args.public_metrics,
        **limits,
    )


def _adapters(args: argparse.Namespace, model_names: list[str]) -> dict[str, LoraConfig]:
    """Returns the adapters of `--lora` by name, with task ids from 1."""
    adapters: dict[str, LoraConfig] = {}
    for task_id, text in enumerate(args.lora, 1):
        name, _, path = text.partition("=")
        if not (name and path) or name in (*model_names, *adapters):
            args.error(f"argument --lora: expected NAME=PATH with a name of its own, not {text!r}")
        adapters[name] = LoraConfig(task_id, path=path)
    return adapters


@asynccontextmanager
async def open_servers(
    args: argparse.Namespace, executor: AsyncExecutor, settings: Settings
) -> AsyncIterator[list[Any]]:
    """Listens where the flags say, starts the executor, and yields the servers: HTTP and gRPC's first, then IPC's."""
    servers, start, addresses = list[Any](), partial(load_adapters, executor, settings.adapters), []
    raise_limit_on_files()
    async with AsyncExitStack() as stack:
        if args.port is not None or args.grpc_port is not None:
            from tokenloom.serving.common.service import Service
            from tokenloom.serving.server import NetworkServer

            service = Service(executor, settings)
            network = NetworkServer(service, args.host, args.port, args.grpc_port, max_connections() if args.ipc else 0)
            servers.append(await stack.enter_async_context(network))
            start, addresses = partial(service.start), servers[0].addresses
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
