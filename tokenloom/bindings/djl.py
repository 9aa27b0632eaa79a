"""A handler for DJL Serving, in place of its FasterTransformer one: `option.entryPoint=tokenloom.bindings.djl`."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tokenloom.api.config import ParallelConfig
from tokenloom.api.errors import InvalidArgumentError, TokenloomError, UnsupportedError
from tokenloom.text.greedy import apply_djl_rule
from tokenloom.text.llm import LLM
from tokenloom.text.params import SamplingParams
from tokenloom.text.prompts import continues_prompt
from tokenloom.text.result import GenerationResult

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
RENAMED = {
    **dict.fromkeys(["max_seq_len", "max_length", "max_new_tokens"], "max_tokens"),
    "num_beams": "beam_width",
    "len_penalty": "length_penalty",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "stop_sequences": "stop",
}
DEFAULTS = {"max_tokens": 50, "length_penalty": 0.0}
OFF = None, "", "false", "disable"

_llm: LLM | None = None


def handle(inputs: Any) -> Any:
    """Answers one call from DJL. The first loads the model, and DJL sends an empty call for just that."""
    from djl_python import Output

    global _llm
    properties, output = inputs.get_properties(), Output()
    _llm = _llm or _load(properties)
    if inputs.is_empty():
        return None
    try:
        with ExitStack() as unfinished:
            batches = inputs.get_batches() if inputs.is_batch() else [inputs]
            is_streamed = properties.get("enable_streaming", "").lower() not in OFF
            calls = [_start(_llm, batch, is_streamed, unfinished) for batch in batches]
            output.add_property("content-type", "application/jsonlines" if is_streamed else "application/json")
            if is_streamed:
                output.add_stream_content(_stream([each for call in calls for each, _ in call], unfinished.pop_all()))
            for index, call in enumerate(() if is_streamed else calls):
                reply = [{"generated_text": echo + each.result().outputs[0].text} for each, echo in call]
                output.add(
                    reply,
                    **{"key": inputs.get_content().key_at(index), "batch_index": index} if inputs.is_batch() else {},
                )
    except TokenloomError as error:
        return Output().error(str(error))
    return output


def _load(properties: dict[str, str]) -> LLM:
    """Starts the model that the options of `serving.properties` describe."""
    for name in "rolling_batch", "async_mode":
        if properties.get(name, "").lower() not in OFF:
            raise UnsupportedError(f"option.{name}={properties[name]} is not supported: use DJL's batch_size")
    sizes = {}
    for kind in "tensor", "pipeline":
        if not (degree := properties.get(f"{kind}_parallel_degree", "1")).isdecimal():
            raise InvalidArgumentError(f"option.{kind}_parallel_degree={degree}: expected a number")
        sizes[f"{kind}_parallel_size"] = int(degree)
    dtype = properties.get("dtype")
    model = properties.get("model_id") or properties["model_dir"]
    fields: dict[str, Any] = {name: properties.get(name) or None for name in ("revision", "model_impl")}
    parallel = ParallelConfig(**sizes)  # type: ignore[arg-type]
    return LLM(model, parallel_config=parallel, dtype=DTYPES.get(dtype or "", dtype), **fields)


def _start(llm: LLM, inputs: Any, is_streamed: bool, unfinished: ExitStack) -> list[tuple[GenerationResult, str]]:
    """Starts a generation for each prompt of one body, and returns each with the text to put before its output.

    Closing `unfinished` aborts them.
    """
    try:
        body = inputs.get_as_json()
        prompts, given = (
            body["inputs"],
            {RENAMED.get(name, name): x for name, x in (body.get("parameters") or {}).items()},
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidArgumentError('expected JSON with "inputs", and perhaps an object of "parameters"') from None
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not (prompts and isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts)):
        raise InvalidArgumentError('"inputs" must be a string or a list of strings')
    echoes = given.pop("return_full_text", continues_prompt(llm.executor.model_info))

    settings = apply_djl_rule(DEFAULTS | given)
    if unknown := settings.keys() - SamplingParams.__struct_fields__:
        raise UnsupportedError(f"The parameter {min(unknown)!r} is not supported")
    lengths = length if isinstance(length := settings.pop("max_tokens"), list) else [length] * len(prompts)
    if len(lengths) != len(prompts):
        raise InvalidArgumentError(f"max_seq_len has {len(lengths)} lengths for {len(prompts)} prompts")
    if is_streamed and settings.get("beam_width", 1) != 1:
        raise UnsupportedError("beam_width: beams cannot be streamed")

    started = []
    for prompt, length in zip(prompts, lengths, strict=True):
        result = llm.generate_async(prompt, SamplingParams(max_tokens=length, **settings), is_streamed)
        unfinished.callback(result.abort)
        started.append((result, prompt if echoes else ""))
    return started


def _stream(results: list[GenerationResult], unfinished: ExitStack) -> Iterator[list[str]]:
    """Yields, for each step, the new text of every prompt."""
    with unfinished:
        while not all(result.finished for result in results):
            yield ["" if result.finished else next(iter(result)).outputs[0].text_diff for result in results]
