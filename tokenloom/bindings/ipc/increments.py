"""The `result` events of an incremental request, which leave out the log probs that earlier ones have brought."""

from tokenloom.api.history import History
from tokenloom.api.response import Result, TopLogProbs
from tokenloom.bindings.ipc import translate
from tokenloom.bindings.ipc.frames import Outcome


class Trimmer:
    """Makes the events of one request, on the server. Beams can change anywhere, so theirs stay whole."""

    def __init__(self, *, has_beams: bool) -> None:
        self._has_beams = has_beams
        self._num_sent: dict[int, int] = {}  # by sequence
        self._has_sent_prompt = False

    def to_outcome(self, request_id: int, result: Result) -> Outcome:
        outcome = translate.to_outcome_without_log_probs(request_id, result)
        if self._has_beams:
            outcome.log_probs, outcome.top_log_probs = result.log_probs, result.top_log_probs
        else:
            num_sent = self._num_sent.get(result.sequence_index, 0)
            log_probs, tops = result.log_probs_from(num_sent)
            outcome.log_probs = None if log_probs is None else [log_probs]
            outcome.top_log_probs = None if tops is None else [tops]
            self._num_sent[result.sequence_index] = num_sent + len(log_probs or tops or ())
        if not self._has_sent_prompt:
            outcome.prompt_log_probs, outcome.prompt_top_log_probs = (
                result.prompt_log_probs,
                result.prompt_top_log_probs,
            )
            self._has_sent_prompt = result.decoding_iter > 0  # a sequence that was cancelled sooner may have only some
        return outcome


class Joiner:
    """Makes whole results of one request's events again, on the client."""

    def __init__(self, *, has_beams: bool) -> None:
        self._has_beams = has_beams
        self._histories: dict[int, tuple[History[float], History[TopLogProbs]]] = {}  # by sequence
        self._prompt_log_probs: History[float | None] | None = None
        self._prompt_tops: History[TopLogProbs | None] | None = None

    def to_result(self, outcome: Outcome) -> Result:
        result, is_last = translate.to_result(outcome), outcome.is_sequence_final or outcome.is_final
        if outcome.prompt_log_probs is not None:
            self._prompt_log_probs = History(outcome.prompt_log_probs)
            self._prompt_tops = History(outcome.prompt_top_log_probs) if outcome.prompt_top_log_probs else None
        if self._prompt_log_probs:
            result.prompt_log_probs = self._prompt_log_probs.so_far(is_last)
            result.prompt_top_log_probs = self._prompt_tops.so_far(is_last) if self._prompt_tops else None
        if not self._has_beams and (outcome.log_probs or outcome.top_log_probs):
            log_probs, tops = self._histories.setdefault(outcome.sequence_index, (History(), History()))
            for name, history in ("log_probs", log_probs), ("top_log_probs", tops):
                if new := getattr(outcome, name):
                    history.extend(new[0])
                    setattr(result, name, history.so_far(is_last, in_list=True))
        return result
