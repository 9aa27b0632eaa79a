"""Runs the rows of one call to a model of TensorRT-LLM's, and decides when a reply is due."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.reply_size import NUMBER_BYTES
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.forms import Reply
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensorrt_llm.inputs import INPUT_OF_FIELD
from tokenloom.serving.kserve.tensorrt_llm.outputs import Output, shared_tensors
from tokenloom.serving.kserve.tensorrt_llm.rows import Row
from tokenloom.serving.kserve.tensors import Tensors


@contextmanager
def naming_inputs() -> Iterator[None]:
    """Makes the executor's refusals name the client's input, and not the field that it has filled."""
    try:
        yield
    except InvalidArgumentError as error:
        for field, name in INPUT_OF_FIELD.items():
            if field in str(error):
                raise InvalidArgumentError(f"input {name!r}: {error}") from None
        raise


def check_reply_size(service: Service, rows: list[Row], length_name: str, own_bytes: int) -> None:
    """Raises if the reply could be too large. `own_bytes` counts the model's text or ids.

    Every tensor is padded to the most beams, steps and prompt tokens of any row.
    """
    requests = [row.generation.request for row in rows]
    num_steps, num_sequences = max(each.max_tokens for each in requests), sum(row.num_sequences for row in rows)
    width = max(row.sampling.beam_width for row in rows)
    asked = f"{length_name}={num_steps} for {num_sequences} sequences with beam_width={width}"
    num_bytes = own_bytes + num_sequences * width * num_steps * NUMBER_BYTES
    streams_beams = any(row.has_beams and row.is_streamed for row in rows)
    service.reply_limit.check(asked, num_bytes, (num_steps + 1) // 2 if streams_beams else 1)  # half long on average

    position_bytes = num_sequences * service.model.vocab_size * NUMBER_BYTES
    if any(each.output_config.return_generation_logits for each in requests):
        asked += ", and return_generation_logits"
        if all(row.is_streamed for row in rows):  # one step is sent at a time, while the others wait as float32
            num_bytes += position_bytes + num_steps * position_bytes // NUMBER_BYTES * 4
        else:
            num_bytes += width * num_steps * position_bytes
        service.reply_limit.check(asked, num_bytes)
    if length := max(len(each.input_token_ids) * each.output_config.return_context_logits for each in requests):
        asked += f", and return_context_logits for {length} tokens"
        service.reply_limit.check(asked, num_bytes + length * position_bytes)
        if any(row.is_streamed for row in rows):  # each of a stream's replies has them, as upstream's do
            service.reply_limit.check(asked, length * position_bytes, num_steps)


async def run_rows(
    inference: Inference, rows: list[Row], own_tensors: Callable[[list[Output]], Tensors]
) -> AsyncIterator[Reply]:
    """Runs the prepared rows, and yields the replies. `own_tensors` gives the model's text or ids for one.

    A decoupled call gets a reply for each finished sequence, or for each step of one that is streamed. Any other call
    gets one reply with all sequences.
    """
    vocab_size = inference.service.model.vocab_size  # read now, since `model` raises once the server drains

    async def reply(outputs: list[Output], *, is_final: bool) -> Reply:
        size = sum(_size_of(output, vocab_size) for output in outputs)
        tensors = await inference.service.pacer.offload(size, lambda: own_tensors(outputs) | shared_tensors(outputs))
        return Reply(tensors, is_final)

    if inference.is_decoupled:
        num_open = sum(row.num_sequences for row in rows)
        async for output in _due_outputs(inference, rows):
            num_open -= output.is_finished
            yield await reply([output], is_final=not num_open)
    else:
        outputs = [output async for output in _due_outputs(inference, rows)]
        yield await reply(sorted(outputs, key=lambda each: (each.row.index, each.sequence_index)), is_final=True)


async def _due_outputs(inference: Inference, rows: list[Row]) -> AsyncIterator[Output]:
    """Yields a sequence's output when it ends, or after each step if it is streamed."""
    generations, growing = [row.generation for row in rows], dict[tuple[int, int], Output]()
    await inference.stop.attach(generations)
    async for index, update in await inference.start(generations):
        if not update.deltas:
            continue
        row, sequence_index = rows[index], update.deltas[0].index
        output = growing.pop((index, sequence_index), None) or Output(row, sequence_index)
        output.add(update)
        if row.sent_adapter and update.deltas[0].scored_tokens:  # only now is it known to fit the model
            inference.state.adapters.keep(row.values["lora_task_id"], row.sent_adapter)
            row.sent_adapter = None
        if row.is_streamed or output.is_finished:
            yield output
        else:
            growing[index, sequence_index] = output


def _size_of(output: Output, vocab_size: int) -> int:
    """Estimates the work of making an output's tensors, in the pacer's units."""
    row, num_tokens = output.row, sum(len(beam.token_ids) for beam in output.beams)
    num_positions = len(row.generation.prompt) if row.asks("return_context_logits") else 0
    if row.asks("return_generation_logits"):
        num_positions += 1 if row.is_streamed else row.generation.request.max_tokens * len(output.beams)
    return 100 + (num_tokens + len(row.echo) * len(output.beams)) // 10 + num_positions * vocab_size // 100
