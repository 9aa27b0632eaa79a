"""The `rollout_func`: it gives the executor the policy's weights, and samples a completion for each prompt."""

import hashlib
from collections.abc import Hashable
from itertools import groupby
from typing import Any

from tokenloom.api.request import Request
from tokenloom.api.response import Result
from tokenloom.bindings.trl.policy import named_tensors
from tokenloom.bindings.trl.requests import request_for, settings_of, token_ids
from tokenloom.executor.executor import Executor
from tokenloom.text.llm import LLM


class Rollouts:
    """Is a `rollout_func` for `GRPOTrainer`, on an `LLM` or an `Executor` of the trainer's model.

    With `sleeps`, the executor gives its memory back after each call, for the trainer's step.
    """

    def __init__(self, engine: LLM | Executor, *, sleeps: bool = False) -> None:
        self._executor, self._sleeps = engine.executor if isinstance(engine, LLM) else engine, sleeps
        self._policy_version: Hashable = None
        self._moment: Hashable = None
        self._num_drawn = 0  # completions, at that moment of the training

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Returns one completion for each prompt. TRL has already repeated each prompt `num_generations` times."""
        settings, prompt_ids = settings_of(trainer), [token_ids(prompt, trainer) for prompt in prompts]
        seed, requests = self._take_seeds(trainer, len(prompts)), []
        for prompt, repeats in groupby(prompt_ids):  # the repeats of a prompt share its computation
            count = len(list(repeats))
            requests.append(request_for(prompt, count, seed, settings, self._executor.model_info.max_seq_len))
            seed += count

        self._follow_policy(trainer)
        self._executor.wake_up()
        completions = [_with_end_token(result) for result in self._run(requests)]
        if self._sleeps:
            self._executor.sleep()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [tokens for tokens, _ in completions],
            "logprobs": [log_probs for _, log_probs in completions],
        }

    def _take_seeds(self, trainer: Any, count: int) -> int:
        """Returns the first of `count` seeds that no other completion has.

        They follow from the trainer's seed and step alone, so a run that resumes from a checkpoint draws the same.
        """
        moment = trainer.args.seed, trainer.args.process_index, trainer.state.global_step, trainer.model.training
        first = self._num_drawn if moment == self._moment else 0
        self._moment, self._num_drawn = moment, first + count
        return int.from_bytes(hashlib.sha256(repr(moment).encode()).digest()[:8]) // 4 + first

    def _follow_policy(self, trainer: Any) -> None:
        """Updates the weights, unless they are those of the last call, as they are throughout an evaluation."""
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        # torch counts the writes to each tensor, which shows a checkpoint that has been loaded between two steps.
        version = model, trainer.state.global_step, sum(parameter._version for parameter in model.parameters())
        if version != self._policy_version:
            self._executor.update_weights(named_tensors(model))
            self._policy_version = version

    def _run(self, requests: list[Request]) -> list[Result]:
        """Returns the result of every sequence, in order. If one request fails, the rest are cancelled."""
        executor, results = self._executor, []
        unfinished = executor.enqueue_requests(requests)
        try:
            while unfinished:
                responses = executor.await_responses(unfinished[0])
                while not responses[-1].is_last:
                    responses += executor.await_responses(unfinished[0])
                del unfinished[0]
                results += sorted((each.result for each in responses), key=lambda result: result.sequence_index)
        finally:
            for request_id in unfinished:
                executor.cancel_request(request_id)
                executor.await_responses(request_id, 0.0)
        return results


def _with_end_token(result: Result) -> tuple[list[int], list[float]]:
    """Returns a sequence's tokens and log probs. TRL takes one without its end token as cut short."""
    assert result.log_probs is not None and result.end_tokens is not None
    tokens, log_probs, end = result.output_token_ids[0], result.log_probs[0], result.end_tokens[0]
    return ([*tokens, end.token_id], [*log_probs, end.log_prob]) if end else (tokens, log_probs)
