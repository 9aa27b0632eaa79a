"""The flags of `tokenloom serve`, and the config and the settings that they describe."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from tokenloom.api.config import ExecutorConfig, KvCacheConfig, ParallelConfig, SchedulerConfig
from tokenloom.api.enums import CapacitySchedulerPolicy
from tokenloom.api.extensions import LoraConfig, PeftCacheConfig
from tokenloom.cli.options import add_model_arguments, add_text_arguments, config_fields, positive
from tokenloom.serving.common.settings import Settings
from tokenloom.text.llm import DEFAULT_MAX_BEAM_WIDTH, use_tokenizer
from tokenloom.text.tokenizer import Tokenizer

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
KV_EVENTS_KEPT = 2**14  # a subscriber that falls further behind gets a snapshot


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


def configure(args: argparse.Namespace) -> tuple[ExecutorConfig, Settings]:
    """Returns the executor's config and the server's settings that the flags describe."""
    config, settings = _executor_config(args), _settings(args)
    if args.triton_config:
        from tokenloom.serving.kserve.config import FasterTransformerConfig  # which needs the extra "serve"

        alias, tp_size, pp_size, defaults = FasterTransformerConfig.read(args.triton_config)
        tp_size, pp_size = args.tp or tp_size, args.pp or pp_size
        config.parallel_config = ParallelConfig(tensor_parallel_size=tp_size, pipeline_parallel_size=pp_size)
        settings = replace(settings, fastertransformer_alias=alias, defaults=defaults | settings.defaults)
    if args.tokenizer:
        use_tokenizer(config, Tokenizer.load(args.tokenizer))
    return config, settings


def _executor_config(args: argparse.Namespace) -> ExecutorConfig:
    num_events = KV_EVENTS_KEPT if args.kv_events or args.dynamo else 0
    return ExecutorConfig(
        kv_cache_config=KvCacheConfig(max_tokens=args.kv_cache_tokens, event_buffer_max_size=num_events),
        scheduler_config=SchedulerConfig(CapacitySchedulerPolicy[args.capacity_policy.upper()]),
        peft_cache_config=PeftCacheConfig(max_adapter_size=args.max_lora_rank),
        **config_fields(args) | {name: getattr(args, name) for name in (*SIZES, "max_restarts")},
    )


def _settings(args: argparse.Namespace) -> Settings:
    names = list(dict.fromkeys(args.served_model_name or [args.model]))
    if args.served_model_name and "" in names:
        args.error("argument --served-model-name: a name is empty")
    limits = {name: getattr(args, name) for name in LIMITS}
    limits["max_upload_bytes"] = max(args.max_upload_bytes, args.max_body_bytes)  # a legal body always fits
    return Settings(
        name=names[0],
        aliases=tuple(names[1:]),
        source=args.model,
        tokenizer=args.tokenizer,
        adapters=_adapters(args, names),
        defaults={name: x for name in ("top_k", "top_p", "temperature") if (x := getattr(args, name)) is not None},
        generation_config=args.generation_config,
        chat_template=args.chat_template,
        parse_special_tokens=args.parse_special_tokens,
        api_key=args.api_key,
        allowed_origins=tuple(origin.rstrip("/") for origin in args.allowed_origins or ()),
        public_metrics=args.public_metrics,
        max_queue_size=args.max_queue_size,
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
