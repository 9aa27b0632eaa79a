"""The caller's record of an open request. It turns events into results, and holds all that a replay needs."""

import time
from array import array
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from tokenloom.api.enums import FinishReason
from tokenloom.api.history import History
from tokenloom.api.request import Request
from tokenloom.api.response import NextToken, RawLogits, Result, SharedLogits
from tokenloom.api.stats import KvCacheMetrics, RequestPerfMetrics, SpeculativeDecodingMetrics, TimingMetrics
from tokenloom.executor.intake import num_returned
from tokenloom.executor.records import BeamTree, PromptRecord, Track, trace
from tokenloom.messages.decoding import OutputOptions
from tokenloom.messages.events import BeamStep, Token
from tokenloom.messages.job import Job
from tokenloom.messages.step import PromptScores

Moment = tuple[int, float]  # an iteration, and when it ended


class Transcript:
    """Records one request's events. `on_token`, `on_beams` and `on_pooled` return a result when one is due."""

    def __init__(self, request: Request, job: Job, vocab_size: int) -> None:
        self.job = job
        self._request, self._vocab_size = request, vocab_size
        self._tracks = {index: Track() for index in job.outputs}  # the unfinished sequences
        # These two are made only if needed, since every object of every queued request slows the garbage collector.
        self._beams = BeamTree() if job.decoding.beams else None
        self._scores = PromptRecord() if job.decoding.output.prompt_scores else None
        self.blocks = KvCacheMetrics()
        self._encoder_output: SharedLogits | None = None
        self.num_tokens = 0  # of all sequences so far. A beam search counts its steps
        self.scheduled_s = 0.0  # when it first ran, or 0 until then
        self.num_drafted = self._num_accepted = 0
        self._first_token: Moment | None = None
        self._latest: Moment | None = None
        output = request.output_config
        self._wants_extras = (
            output.return_log_probs or output.return_perf_metrics or job.decoding.output != OutputOptions()
        )

    @property
    def lengths(self) -> dict[int, int]:
        """The length of each unfinished sequence's output. A beam search counts as one, by its steps."""
        return {0: self._beams.num_steps} if self._beams else {i: len(x.tokens) for i, x in self._tracks.items()}

    def job_from_here(self, tokens_to_make_alone: int = 0) -> Job:
        """Returns the job that carries on from the tokens so far, for ranks that know nothing of the request."""
        outputs = {index: track.tokens.copy() for index, track in self._tracks.items()}
        alone_until = max(self.lengths.values()) + tokens_to_make_alone if tokens_to_make_alone else 0
        return replace(self.job, outputs=outputs, has_scores=self._latest is not None, alone_until=alone_until)

    def ids_of(self, sequence_index: int) -> list[list[int]] | None:
        """Returns the prompt and output of each beam, as a callback sees them, or None if the sequence has ended."""
        if beams := self._beams:
            return [self.job.prompt + trace(beams.nodes, leaf).tokens for leaf in beams.live_leaves]
        return [self.job.prompt + self._tracks[sequence_index].tokens] if sequence_index in self._tracks else None

    def on_token(self, event: Token, moment: Moment) -> Result | NextToken | None:
        """Records a token. A streamed token with nothing else to report comes back as the cheaper `NextToken`."""
        if (track := self._tracks.get(event.sequence_index)) is None:
            return None  # the sequence has been cancelled
        self._first_token, self._latest = self._first_token or moment, moment
        self.num_tokens += 1
        track.add(event)
        track.num_steps += not event.is_extra
        self._num_accepted += event.is_extra
        if event.reason:
            del self._tracks[event.sequence_index]
        elif not self._request.streaming:
            return None
        elif not (self._wants_extras or self._request.return_all_generated_tokens):
            track.num_sent += 1
            return NextToken(event.token, event.sequence_index, track.num_steps, track.tokens_per_step)
        return self._result([track], event.sequence_index, track.num_steps)

    def on_beams(self, event: BeamStep, moment: Moment) -> Result | None:
        """Records a step of a beam search. Steps that a replay repeats give no result."""
        assert self._beams is not None
        if not self._beams.add(event):
            return None
        self._first_token, self._latest = self._first_token or moment, moment
        self.num_tokens += 1
        if event.is_last:
            self._tracks.clear()
        elif not self._request.streaming:
            return None
        return self._result(self._beams.best(num_returned(self._request)), 0, event.step)

    def on_scores(self, scores: PromptScores) -> None:
        assert self._scores is not None
        self._scores.add(scores)

    def on_encoded(self, output: bytes) -> None:
        length = len(self.job.encoder_input or self.job.prompt)
        self._encoder_output = SharedLogits([[output]], (length, len(output) // (4 * length)))

    def on_pooled(self, output: bytes, moment: Moment) -> Result:
        self._first_token = self._latest = moment
        self.num_tokens += 1  # so that the supervisor counts it as progress
        (result,) = self.stop(FinishReason.LENGTH, None)
        result.pooled_output = array("f", output).tolist()
        return result

    def stop(self, reason: FinishReason, sequence_index: int | None) -> list[Result]:
        """Ends one sequence, or all, with what they have so far."""
        results = []
        for index in [i for i in self._tracks if sequence_index in (None, i)]:
            track = self._tracks.pop(index)
            tracks = self._beams.best(num_returned(self._request)) if self._beams else [track]
            for each in tracks:
                each.reason = reason
            results.append(self._result(tracks, index, track.num_steps or len(tracks[0].tokens)))
        return results

    def _result(self, tracks: list[Track], sequence_index: int, num_steps: int) -> Result:
        """Returns the result for one sequence, or for the best beams. A streamed one has only what is unsent."""
        request, first = self._request, tracks[0]
        if not request.streaming:
            prompt = [] if request.output_config.exclude_input_from_output else self.job.prompt
            token_ids = [prompt + track.tokens for track in tracks]
        elif request.return_all_generated_tokens or self.job.decoding.beams:
            token_ids = [track.tokens.copy() for track in tracks]
        else:
            token_ids, first.num_sent = [first.tokens[first.num_sent :]], len(first.tokens)
        reasons, ends = [track.reason for track in tracks], [track.end for track in tracks]
        result = Result(
            is_final=not self._tracks,
            output_token_ids=token_ids,
            finish_reasons=reasons,
            sequence_index=sequence_index,
            is_sequence_final=bool(first.reason),
            decoding_iter=num_steps,
            end_tokens=ends,
            avg_decoded_tokens_per_iter=first.tokens_per_step,
        )
        if self._wants_extras:
            self._add_extras(result, tracks)
        return result

    def _add_extras(self, result: Result, tracks: list[Track]) -> None:
        """Adds the log probs, logits and metrics that the request has asked for."""
        output, options = self._request.output_config, self.job.decoding.output
        is_last = result.is_sequence_final or result.is_final
        if output.return_log_probs:
            result.log_probs = _histories([track.log_probs for track in tracks], is_last)
            result.cum_log_probs = [track.cum_log_prob for track in tracks]
        if options.num_top:
            result.top_log_probs = _histories([track.tops for track in tracks], is_last)
        if self._scores and options.prompt_log_probs:
            result.prompt_log_probs = self._scores.log_probs.so_far(is_last)
            result.prompt_top_log_probs = self._scores.tops.so_far(is_last) if options.num_top else None
        if self._scores and options.context_logits:
            result.context_logits = self._scores.logits(self._vocab_size)
        if options.generation_logits:
            result.generation_logits = self._generation_logits(tracks)
        result.encoder_output = self._encoder_output
        if output.return_perf_metrics:
            result.request_perf_metrics = self._perf_metrics(result.is_final)

    def _generation_logits(self, tracks: list[Track]) -> RawLogits:
        if self._request.streaming:
            steps, tracks[0].logits = tracks[0].logits, []
            return RawLogits([steps], (len(steps), 1, self._vocab_size))
        max_tokens = self.job.decoding.stops.max_len - len(self.job.prompt)
        return RawLogits([track.logits for track in tracks], (len(tracks), max_tokens, self._vocab_size))

    def _perf_metrics(self, is_final: bool) -> RequestPerfMetrics:
        never = None, 0.0
        (first_iter, first_token_s), (latest_iter, _) = self._first_token or never, self._latest or never
        times_s = self.job.arrival_s, self.scheduled_s, first_token_s, time.monotonic() if is_final else 0
        arrival, scheduled, first_token, last_token = (timedelta(seconds=time_s) for time_s in times_s)
        timing = TimingMetrics(arrival, scheduled, first_token, last_token)
        last_iter = latest_iter if is_final else None
        accepted, drafted = self._num_accepted, self.num_drafted
        drafts = SpeculativeDecodingMetrics(accepted / max(1, drafted), accepted, drafted)
        return RequestPerfMetrics(timing, self.blocks, drafts, first_iter, last_iter, latest_iter)


def _histories(of_beams: list[History[Any]], is_last: bool) -> Any:
    """Returns a result's lists of log probs, by beam."""
    return of_beams[0].so_far(is_last, in_list=True) if len(of_beams) == 1 else [each.copy() for each in of_beams]
