"""Tells Dynamo's frontend which models a worker serves, and what it can take."""

import asyncio
import json
from functools import partial

from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeConfig
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from tokenloom.bindings.dynamo.options import WorkerOptions, folder_for_frontend
from tokenloom.executor.async_executor import AsyncExecutor


async def register_models(
    endpoint: Endpoint, executor: AsyncExecutor, options: WorkerOptions, config: DynamoRuntimeConfig, *, has_chats: bool
) -> None:
    """Registers the model, and each adapter as a model of its own, which is how Dynamo's clients choose one."""
    assert executor.model_identity is not None
    folder = str(await asyncio.to_thread(folder_for_frontend, executor.model_identity, options.tokenizer))
    cache = executor.load_meter.kv_cache
    name, *aliases = options.names
    register = partial(
        register_model,
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions if has_chats else ModelType.Completions,
        endpoint,
        folder,
        name,
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=cache.tokens_per_block,
        runtime_config=_runtime_config(executor.model_info.max_seq_len, cache.max_num_blocks, options, config),
        custom_template_path=config.custom_jinja_template,
    )
    await register(model_aliases=aliases)
    for adapter in options.adapters:
        await register(lora_name=adapter, base_model_path=folder)


def _runtime_config(
    max_seq_len: int, num_blocks: int, options: WorkerOptions, config: DynamoRuntimeConfig
) -> ModelRuntimeConfig:
    """Returns the worker's limits and parsers. It offers no structural tags, so tool calls get JSON schemas."""
    runtime = ModelRuntimeConfig()
    runtime.context_length, runtime.total_kv_blocks = max_seq_len, num_blocks
    if options.max_batch_size:
        runtime.max_num_seqs = options.max_batch_size
    if options.max_num_tokens:
        runtime.max_num_batched_tokens = options.max_num_tokens
    runtime.kv_event_publishing_enabled = True
    runtime.enable_local_indexer, runtime.kv_state_endpoint = config.enable_local_indexer, config.kv_state_endpoint
    runtime.tool_call_parser, runtime.reasoning_parser = config.dyn_tool_call_parser, config.dyn_reasoning_parser
    runtime.exclude_tools_when_tool_choice_none = config.exclude_tools_when_tool_choice_none
    if config.dyn_default_thinking_mode:
        runtime.set_engine_specific("default_thinking_mode", json.dumps(config.dyn_default_thinking_mode))
    return runtime
