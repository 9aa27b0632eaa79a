"""Turns the executor's results into the chunks that Dynamo's frontend reads."""

from typing import Any

import msgspec

from tokenloom.api.enums import FinishReason
from tokenloom.api.response import Result, TopLogProbs
from tokenloom.bindings.dynamo import migration
from tokenloom.bindings.dynamo.protocol import DynamoRequest
from tokenloom.text.tokenizer import Tokenizer

Chunk = dict[str, Any]

REASONS = {FinishReason.END_ID: "stop", FinishReason.LENGTH: "length"}


class Reply:
    """Makes one request's chunks, one for each streamed result."""

    def __init__(self, request: DynamoRequest, tokenizer: Tokenizer) -> None:
        self._options, self._tokenizer = request.output_options, tokenizer
        self._prompt = request.token_ids[: migration.original_prompt_len(request)]
        self._num_generated = len(request.token_ids) - len(self._prompt)
        self._owes_bookmark = True
        self.num_cached_tokens = 0  # of the request's tokens, on this worker

    def chunk_for(self, result: Result) -> Chunk:
        end = result.end_tokens[0]  # the frontend wants to see it, and hides it itself
        tokens = [end.token_id] if end else result.output_token_ids[0]
        self._num_generated += len(tokens)
        chunk: Chunk = {"token_ids": tokens, "index": result.sequence_index}
        if tokens and self._options.logprobs is not None:
            chunk |= self._log_probs(tokens[0], result)
        if self._owes_bookmark:
            chunk["worker_trace_link"] = msgspec.to_builtins(migration.bookmark(len(self._prompt)))
            self._owes_bookmark = False
        if result.is_sequence_final:
            chunk |= {"finish_reason": REASONS[result.finish_reasons[0]], "completion_usage": self._usage()}
            if result.prompt_log_probs:
                chunk["engine_data"] = {"prompt_logprobs": self._prompt_log_probs(result)}
        return chunk

    def _usage(self) -> dict[str, Any]:
        num_prompt, num_generated = len(self._prompt), self._num_generated
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": {"cached_tokens": min(self.num_cached_tokens, num_prompt)},
        }

    def _log_probs(self, token: int, result: Result) -> Chunk:
        if end := result.end_tokens[0]:
            log_prob, top = end.log_prob, end.top_log_probs
        else:
            log_probs, tops = result.log_probs_from(-1)
            assert log_probs is not None
            log_prob, top = log_probs[0], tops[0] if tops else None
        spell, bytes_of = self._tokenizer.spell, self._tokenizer.bytes_of
        entries = [
            {"rank": rank, "token_id": each, "token": spell(each), "bytes": list(bytes_of(each)), "logprob": value}
            for rank, (each, value) in enumerate(_best(top, self._options.logprobs, token, log_prob).items(), 1)
        ]
        return {"log_probs": [log_prob], "top_logprobs": [entries]}

    def _prompt_log_probs(self, result: Result) -> list[dict[str, Any] | None]:
        """Returns, for each position but the first, a map from the ids of its likeliest tokens and of its own."""
        log_probs, tops = result.prompt_log_probs or [], result.prompt_top_log_probs
        positions: list[dict[str, Any] | None] = [None]
        for i, (token, log_prob) in enumerate(zip(self._prompt[1:], log_probs[1:], strict=False), 1):
            assert log_prob is not None
            best = _best(tops[i] if tops else None, self._options.prompt_logprobs, token, log_prob)
            positions.append(
                {str(each): {"logprob": x, "decoded_token": self._tokenizer.spell(each)} for each, x in best.items()}
            )
        return positions


def _best(top: TopLogProbs | None, count: int | None, token: int, log_prob: float) -> TopLogProbs:
    """Returns so many of the likeliest tokens, and after them the sequence's own if it is not among them."""
    return dict(list((top or {}).items())[:count]) | {token: log_prob}
