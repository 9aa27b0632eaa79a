"""What `tensorrt_llm.LLM` returns: Tokenloom's results, with the fields that only TensorRT-LLM's have."""

from dataclasses import dataclass, field
from typing import Any, cast

from tokenloom.api.response import Result
from tokenloom.api.stats import RequestPerfMetrics
from tokenloom.bindings.upstream.sampling_params import SamplingParams
from tokenloom.text import result as text_result
from tokenloom.text.generation import Logprobs, Update

__all__ = ["CompletionOutput", "RequestOutput"]


@dataclass
class CompletionOutput(text_result.CompletionOutput):
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, repr=False)
    generation_logits: Any = field(default=None, repr=False, compare=False)  # [steps, vocab]
    request_perf_metrics: RequestPerfMetrics | None = field(default=None, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def logprobs_diff(self) -> list[Logprobs]:
        return (self.logprobs or [])[self.length - len(self.token_ids_diff) :]


class RequestOutput(text_result.GenerationResult):
    """Holds a generation's outputs so far. With `best_of`, the likeliest `n` are left when it has finished."""

    _new_output = CompletionOutput

    def __init__(self, request_id: int, sampling_params: SamplingParams, **arguments: Any) -> None:
        super().__init__(request_id, **arguments)
        self.id, self.sampling_params = request_id, sampling_params
        self._is_streamed = arguments["generation"].request.streaming

    def _apply(self, update: Update) -> None:
        super()._apply(update)
        for beam, output in enumerate(cast(list[CompletionOutput], self._changed)):
            output.prompt_logprobs = self.prompt_logprobs
            if update.result:
                self._add_extras(output, update.result, beam)
        if self.finished and self.sampling_params.picks_best:
            self._keep_best()

    def _add_extras(self, output: CompletionOutput, result: Result, beam: int) -> None:
        self.context_logits, output.request_perf_metrics = result.context_logits, result.request_perf_metrics
        if (logits := result.generation_logits) is None:
            return
        if not self._is_streamed:
            output.generation_logits = logits[beam, : output.length]
        elif output.generation_logits is None:
            output.generation_logits = logits[: output.length, beam]
        else:
            import torch

            output.generation_logits = torch.cat([output.generation_logits, logits[:, beam]])[: output.length]

    def _keep_best(self) -> None:
        self.outputs.sort(key=lambda output: -(output.cumulative_logprob or 0.0))
        del self.outputs[self.sampling_params.n :]
        for index, output in enumerate(self.outputs):
            output.index = index
            output.logprobs = output.logprobs if self.sampling_params.asks_for_logprobs else None
