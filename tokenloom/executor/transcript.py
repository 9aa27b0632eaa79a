"""The caller's record of an open request. It turns events into results, and holds all that a replay needs."""

import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from tokenloom.api.enums import FinishReason
from tokenloom.api.history import History
from tokenloom.api.request import Request
from tokenloom.api.response import EndToken, NextToken, RawLogits, Result, SharedLogits, TopLogProbs
from tokenloom.api.stats import KvCacheMetrics, RequestPerfMetrics, SpeculativeDecodingMetrics, TimingMetrics
from tokenloom.executor.intake import num_returned
from tokenloom.messages.decoding import OutputOptions, SampleExtras
from tokenloom.messages.events import ROOT, BeamNode, BeamStep, Token
from tokenloom.messages.job import Job
from tokenloom.messages.step import PromptScores

NOT_FINISHED = FinishReason.NOT_FINISHED
Moment = tuple[int, float]  # an iteration, and when it ended


@dataclass(slots=True)
class Track:
    """Holds what one sequence or beam has generated."""

    tokens: list[int] = field(default_factory=list)
    log_probs: History[float] = field(default_factory=History)
    tops: History[TopLogProbs] = field(default_factory=History)
    logits: list[bytes] = field(default_factory=list)  # one for each step whose logits have not been sent yet
    cum_log_prob: float = 0.0
    end: EndToken | None = None
    reason: FinishReason = NOT_FINISHED
    num_sent: int = 0
    num_steps: int = 0

    def add(self, step: Token | BeamNode) -> None:
        log_prob, top = step.log_prob, None
        self.cum_log_prob += log_prob
        if extras := step.extras:
            log_prob, top = log_prob - extras.top_k_log_mass, _top(extras) or None
            if extras.logits:
                self.logits.append(extras.logits)
        if step.reason:
            self.reason = step.reason
            if step.reason == FinishReason.END_ID:
                self.end = EndToken(step.token, log_prob, top)
                return
        self.tokens.append(step.token)
        self.log_probs.append(log_prob)
        if top:
            self.tops.append(top)


class Transcript:
    """Records one request's events. `on_token` and `on_beams` return a result when one is due."""

    def __init__(self, request: Request, job: Job, vocab_size: int) -> None:
        self.job = job
        self._request, self._vocab_size = request, vocab_size
        self._tracks = {index: Track() for index in job.outputs}  # the unfinished sequences
        self._nodes: list[BeamNode] = []
        self._live_leaves = [ROOT]
        self._shown: tuple[int, list[BeamNode], list[int]] = 0, [], []  # the furthest step that the beams have made
        self._context_logits: list[bytes] = []  # one for each chunk of the prompt
        self._raw_context_logits: SharedLogits | None = None  # of those chunks, which all results share
        self._prompt_log_probs: History[float | None] = History([None])
        self._prompt_tops: History[TopLogProbs | None] = History([None])
        self.blocks = KvCacheMetrics()
        self._encoder_output: SharedLogits | None = None
        self.num_tokens = 0  # that have come, or for beams the steps
        self.scheduled_s = 0.0
        self.num_drafted = self._num_accepted = 0
        self._first_token: Moment | None = None
        self._latest: Moment | None = None
        output = request.output_config
        self._wants_extras = (
            output.return_log_probs or output.return_perf_metrics or job.decoding.output != OutputOptions()
        )

    def job_from_here(self, tokens_to_make_alone: int = 0) -> Job:
        """Returns the job that carries on from the tokens so far, for ranks that know nothing of the request."""
        outputs = {index: track.tokens.copy() for index, track in self._tracks.items()}
        alone_until = tokens_to_make_alone and tokens_to_make_alone + max(self._shown[0], *map(len, outputs.values()))
        return replace(self.job, outputs=outputs, has_scores=self._latest is not None, alone_until=alone_until)

    def ids_of(self, sequence_index: int) -> list[list[int]] | None:
        """Returns the prompt and output of each beam, as a callback sees them, or None if the sequence has ended."""
        if self.job.decoding.beams:
            return [self.job.prompt + _trace(self._nodes, leaf).tokens for leaf in self._live_leaves]
        return [self.job.prompt + self._tracks[sequence_index].tokens] if sequence_index in self._tracks else None

    def on_token(self, event: Token, moment: Moment) -> Result | NextToken | None:
        if (track := self._tracks.get(event.sequence_index)) is None:
            return None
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
            return NextToken(event.token, event.sequence_index, track.num_steps)
        return self._result([track], event.sequence_index, track.num_steps)

    def on_beams(self, event: BeamStep, moment: Moment) -> Result | None:
        """Records a step of beam search. A replay starts again at step 0, and shows nothing until it has caught up."""
        if event.step == 0:
            self._nodes = []
        self._nodes += event.nodes
        self._live_leaves = event.leaves
        if event.step <= self._shown[0] and not event.is_last:
            return None
        self._first_token, self._latest = self._first_token or moment, moment
        self.num_tokens += 1
        self._shown = event.step, self._nodes, event.leaves
        if event.is_last:
            self._tracks.clear()
        return self._result(self._beam_tracks(), 0, event.step) if event.is_last or self._request.streaming else None

    def on_scores(self, scores: PromptScores) -> None:
        """Records the scores of a chunk of the prompt. After a pause they start again, and replace the old ones."""
        self._context_logits = [*(self._context_logits if scores.start else []), scores.logits]
        self._raw_context_logits = None
        self._prompt_log_probs[scores.start + 1 :] = scores.log_probs
        self._prompt_tops[scores.start + 1 :] = map(_top, scores.tops)

    def on_encoded(self, output: bytes) -> None:
        length = len(self.job.encoder_input)
        self._encoder_output = SharedLogits([[output]], (length, len(output) // (4 * length)))

    def stop(self, reason: FinishReason, sequence_index: int | None) -> list[Result]:
        """Ends one sequence, or all, with what they have so far."""
        results = []
        for index in [i for i in self._tracks if sequence_index in (None, i)]:
            track = self._tracks.pop(index)
            tracks = self._beam_tracks() if self.job.decoding.beams else [track]
            for each in tracks:
                each.reason = reason
            results.append(self._result(tracks, index, track.num_steps or len(tracks[0].tokens)))
        return results

    def _beam_tracks(self) -> list[Track]:
        _, nodes, leaves = self._shown
        count = num_returned(self._request)
        return [_trace(nodes, leaf) for leaf in leaves[:count] or [ROOT] * count]

    def _result(self, tracks: list[Track], sequence_index: int, num_steps: int) -> Result:
        request, first = self._request, tracks[0]
        if not request.streaming:
            prompt = [] if request.output_config.exclude_input_from_output else self.job.prompt
            token_ids = [prompt + track.tokens for track in tracks]
        elif request.return_all_generated_tokens or self.job.decoding.beams:
            token_ids = [track.tokens.copy() for track in tracks]
        else:
            token_ids, first.num_sent = [first.tokens[first.num_sent :]], len(first.tokens)
        reasons, ends = [track.reason for track in tracks], [track.end for track in tracks]
        result = Result(not self._tracks, token_ids, reasons, sequence_index, bool(first.reason), num_steps, ends)
        if self._wants_extras:
            self._add_extras(result, tracks)
        return result

    def _add_extras(self, result: Result, tracks: list[Track]) -> None:
        output, options = self._request.output_config, self.job.decoding.output
        if output.return_log_probs:
            result.log_probs = _histories([track.log_probs for track in tracks], tracks[0])
            result.cum_log_probs = [track.cum_log_prob for track in tracks]
        if options.num_top:
            result.top_log_probs = _histories([track.tops for track in tracks], tracks[0])
        if options.prompt_log_probs:
            result.prompt_log_probs = self._prompt_log_probs.so_far()
            result.prompt_top_log_probs = self._prompt_tops.so_far() if options.num_top else None
        if options.context_logits:
            shape = sum(map(len, self._context_logits)) // (4 * self._vocab_size), self._vocab_size
            self._raw_context_logits = self._raw_context_logits or SharedLogits([self._context_logits], shape)
            result.context_logits = self._raw_context_logits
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


def _histories(of_beams: list[History[Any]], first: Track) -> Any:
    """Returns a result's lists of log probs. Those of a sequence that goes on are copied only if they are read."""
    if len(of_beams) == 1 and not first.reason:
        return of_beams[0].so_far(in_list=True)
    return [each.copy() for each in of_beams]


def _top(extras: SampleExtras) -> TopLogProbs:
    return dict(zip(extras.top_tokens, extras.top_log_probs, strict=True))


def _trace(nodes: list[BeamNode], leaf: int) -> Track:
    """Rebuilds a beam by following the parents from its last node."""
    path = []
    while leaf != ROOT:
        path.append(nodes[leaf])
        leaf = nodes[leaf].parent
    track = Track()
    for node in reversed(path):
        track.add(node)
    return track
