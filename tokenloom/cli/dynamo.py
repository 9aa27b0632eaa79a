"""`tokenloom serve --dynamo`: which flags go with it, and how they start the worker."""

import argparse
import os
from functools import partial

from tokenloom.api.config import ExecutorConfig
from tokenloom.bindings.dynamo.options import WorkerOptions
from tokenloom.cli.options import add_model_arguments
from tokenloom.executor.async_executor import AsyncExecutor
from tokenloom.extras import require_extra
from tokenloom.serving.common.loading import load_model
from tokenloom.serving.common.settings import Settings

# Besides the model's own. Any other flag is refused, so one that `serve` gains is never silently ignored.
OBEYED = {
    *("dynamo", "tp", "pp", "tokenizer", "lora", "served_model_name", "kv_events"),
    *("log_level", "log_interval_seconds"),
    *("generation_config", "top_k", "top_p", "temperature"),
    *("max_batch_size", "max_num_tokens", "max_seq_len", "max_queue_size", "kv_cache_tokens", "capacity_policy"),
    *("max_lora_rank", "max_restarts", "drain_seconds"),
}
DYNAMO_LEVELS = {"debug": "info", "info": "info", "warning": "warn", "error": "error"}  # its "debug" shows requests
ADVICE = {
    "api_key": "Dynamo's frontend would not check it, so unset TOKENLOOM_API_KEY too",
    "chat_template": "name the file in DYN_CUSTOM_JINJA_TEMPLATE",
    "max_beam_width": "Dynamo asks for no beams",
}


def refuse_other_flags(args: argparse.Namespace) -> None:
    """Exits with a usage error if a flag is set that a worker has no use for."""
    add_model_arguments(of_model := argparse.ArgumentParser())
    obeyed = OBEYED | vars(of_model.parse_args(["MODEL"])).keys()
    for name, value in vars(args).items():
        default = None if name == "api_key" else args.default_of(name)  # whose default is from the environment
        if name not in obeyed and value != default:
            advice = ADVICE.get(name, "Dynamo's frontend is the server, and has its own flags")
            args.error(f"argument --{name.replace('_', '-')}: not allowed with --dynamo: {advice}")


async def serve(args: argparse.Namespace, executor: AsyncExecutor, config: ExecutorConfig, settings: Settings) -> None:
    """Runs the worker on the leader's executor, until SIGTERM or until the ranks are lost for good."""
    os.environ.setdefault("DYN_LOG", DYNAMO_LEVELS[args.log_level])  # which Dynamo reads as it is imported
    require_extra("dynamo", "--dynamo")
    from tokenloom.bindings.dynamo.worker import run_worker

    options = WorkerOptions(
        names=list(settings.names),
        tokenizer=settings.tokenizer,
        adapters=settings.task_ids,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        drain_s=args.drain_seconds,
    )
    await run_worker(executor, options, partial(load_model, executor, settings))
