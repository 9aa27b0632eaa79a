"""A handler for DJL Serving, in place of its FasterTransformer one: `option.entryPoint=tokenloom.bindings.djl`.

This module starts the model. `body` reads what a client has sent, `completion` generates it, and `outputs` replies in
the form that DJL wants for one client, for a batch, or in async mode.
"""

from typing import Any

from tokenloom.api.config import ParallelConfig
from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.bindings.djl import outputs
from tokenloom.executor.launch import peers
from tokenloom.text.llm import LLM

Options = dict[str, Any]  # of `serving.properties`. They are strings, but for degrees from DJL's command line

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
OFF = "", "false", "disable"

_options: Options | None = None
_llm: LLM | None = None


def handle(inputs: Any) -> Any:
    """Answers one call from DJL, whose first is empty and loads the model. In async mode it returns a coroutine."""
    global _options, _llm
    if _options is None:  # the properties of later calls are a client's HTTP headers, even if the load has failed
        _options = dict(inputs.get_properties())
    _llm = _llm or _load(_options)
    streams = _is_on(_options, "enable_streaming")
    if _is_on(_options, "async_mode"):
        return outputs.answer_async(_llm, inputs, streams=streams)
    if inputs.is_empty():
        return None
    answer = outputs.answer_batch if _is_batch(inputs) else outputs.answer_one
    return answer(_llm, inputs, streams=streams)


def _load(options: Options) -> LLM:
    """Starts the model that the options describe."""
    if _is_on(options, "rolling_batch"):
        raise UnsupportedError(
            f"option.rolling_batch={options['rolling_batch']} is not supported: "
            "set it to disable, and use option.async_mode=true or DJL's batch_size"
        )
    if peers.world_size() > 1 and "use_passive_workers" in options and not _is_on(options, "use_passive_workers"):
        raise UnsupportedError(
            f"option.use_passive_workers={options['use_passive_workers']} is not supported: only rank 0 takes requests"
        )
    parallel = ParallelConfig(
        tensor_parallel_size=_degree(options, "tensor_parallel_degree"),
        pipeline_parallel_size=_degree(options, "pipeline_parallel_degree"),
    )
    dtype = options.get("dtype")
    model = options.get("model_id") or options["model_dir"]
    fields: Options = {name: options.get(name) or None for name in ("revision", "model_impl")}
    return LLM(model, parallel_config=parallel, dtype=DTYPES.get(dtype or "", dtype), **fields)


def _degree(options: Options, name: str) -> int:
    if not (degree := str(options.get(name, 1)).strip()).isdecimal():
        raise InvalidArgumentError(f"option.{name}={degree}: expected a number")
    return int(degree)


def _is_on(options: Options, name: str) -> bool:
    return str(options.get(name) or "").strip().lower() not in OFF


def _is_batch(inputs: Any) -> bool:
    """Whether DJL has put several clients' calls together. A lone client's header `batch_size` fools `is_batch`."""
    return bool(inputs.get_content().key_at(0).startswith("batch_") and inputs.is_batch())
