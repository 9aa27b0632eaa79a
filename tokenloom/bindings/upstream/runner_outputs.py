"""Collects the results of a runner's call, and lays them out as the tensors that TensorRT-LLM returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from tokenloom.api.request import Request
from tokenloom.api.response import Result
from tokenloom.bindings.upstream.runner_call import RunnerCall
from tokenloom.executor.intake import num_returned


@dataclass
class _Sequence:
    """Holds what one sequence or beam has generated so far."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    cum_log_prob: float = 0.0
    logits: list[torch.Tensor] = field(default_factory=list)  # [vocab] for each step that is shown


class RunnerOutputs:
    """Holds a batch's sequences. All tensors are on the CPU."""

    def __init__(self, call: RunnerCall, requests: list[Request], width: int) -> None:
        self._call, self._width = call, width
        self._has_beams = requests[0].sampling_config.beam_width > 1
        self._rows = [[_Sequence() for _ in range(num_returned(request))] for request in requests]
        self._context_logits: list[torch.Tensor | None] = [None] * len(requests)

    def add(self, results: dict[int, Result]) -> Self:
        """Takes a result for each of some rows."""
        for row, result in results.items():
            self._context_logits[row] = result.context_logits
            for beam in range(len(result.output_token_ids)):
                self._update(self._rows[row][result.sequence_index + beam], result, beam)
        return self

    def tensors(self) -> Any:
        """Returns `output_ids`, or the dict of all that the call asked for."""
        call = self._call
        padding = next(token for token in (call.end_id, call.pad_id, 0) if token is not None)
        output_ids = torch.full((len(self._rows), len(self._rows[0]), self._width), padding, dtype=torch.int32)
        lengths = torch.zeros(output_ids.shape[:2], dtype=torch.int32)
        for row, (prompt, sequences) in enumerate(zip(call.batch_input_ids, self._rows, strict=True)):
            for index, sequence in enumerate(sequences):
                lengths[row, index] = len(tokens := prompt + sequence.tokens)
                output_ids[row, index, : len(tokens)] = torch.tensor(tokens)
        if not call.return_dict:
            return output_ids

        outputs: dict[str, Any] = {"output_ids": output_ids}
        if call.output_sequence_lengths:
            outputs["sequence_lengths"] = lengths
        if call.output_log_probs:  # [batch, sequences, steps]
            outputs["log_probs"] = self._padded(lambda each: torch.tensor(each.log_probs))
        if call.output_cum_log_probs:
            outputs["cum_log_probs"] = torch.tensor([[each.cum_log_prob for each in row] for row in self._rows])
        if call.output_context_logits:  # [prompt, vocab] for each row
            outputs["context_logits"] = list(self._context_logits)
        if call.output_generation_logits:
            outputs["generation_logits"] = self._generation_logits()
        return outputs

    def _update(self, sequence: _Sequence, result: Result, beam: int) -> None:
        if self._has_beams:  # which come whole each time
            sequence.tokens, sequence.log_probs = [], []
        sequence.tokens += result.output_token_ids[beam]
        if result.cum_log_probs:
            sequence.log_probs += result.log_probs_from(len(sequence.log_probs), beam)[0] or []
            sequence.cum_log_prob = result.cum_log_probs[beam]
        if (logits := result.generation_logits) is not None:
            earlier = sequence.logits if self._call.streaming and self._call.return_all_generated_tokens else []
            sequence.logits = [*earlier, *(logits[:, beam] if self._call.streaming else logits[beam])]

    def _generation_logits(self) -> torch.Tensor | None:
        """Returns [batch, sequences, steps, vocab], or when streamed [batch, steps, sequences, vocab].

        Streamed beams have none.
        """
        if (some := next((each.logits[0] for row in self._rows for each in row if each.logits), None)) is None:
            return None
        logits = self._padded(lambda each: torch.stack(each.logits) if each.logits else some.new_zeros(0, len(some)))
        return logits.transpose(1, 2) if self._call.streaming else logits

    def _padded(self, steps_of: Callable[[_Sequence], torch.Tensor]) -> torch.Tensor:
        """Returns [batch, sequences, steps, ...], with zeros after each sequence's last step."""
        steps = [steps_of(each) for row in self._rows for each in row]
        padded = torch.nn.utils.rnn.pad_sequence(steps, batch_first=True)
        return padded.view(len(self._rows), len(self._rows[0]), *padded.shape[1:])
