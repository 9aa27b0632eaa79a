"""Samples that are queued on the device: the next token of a step's entries, and those after their drafts."""

from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from operator import add

from torch import Tensor

from tokenloom.messages.step import Postponed, Step, StepResult
from tokenloom.sampling.sampler import Sampler, select_rows


class SamplesInFlight:
    """The next token of some of a step's entries, queued on the device. `wait` reads them."""

    def __init__(
        self, sampler: Sampler, step: Step, entries: list[int], logits: Tensor, num_accepted: list[int] | None = None
    ) -> None:
        """Takes a row of `logits` for each of `entries`. With `num_accepted`, each follows so much of its draft."""
        self._sampler, self._step = sampler, step
        rows, positions, last_tokens = _places_of(step, entries, num_accepted)
        self._late: dict[int, tuple[Future[None], Tensor]] = {}  # by entry: its slow mask, and a copy of its logits
        if slow_masks := sampler.make_masks(rows, positions, last_tokens):
            # Such a row is sampled alone when its mask has come. Within a draft it just stops, since it has a token
            # from this step, and the next will run it again.
            if not num_accepted:
                self._late = {entries[i]: (mask, logits[i : i + 1].clone()) for i, mask in slow_masks.items()}
            ready = [i for i in range(len(entries)) if i not in slow_masks]
            entries, rows, positions, last_tokens = (
                [values[i] for i in ready] for values in (entries, rows, positions, last_tokens)
            )
            logits = select_rows(logits, ready)
        self._entries = entries
        self._pending = sampler.sample(logits, rows, positions, last_tokens) if entries else None
        # Looked up now: by the time of the wait, the next step may have given these rows to others.
        self._wanting_logits = [i for i, row in enumerate(rows) if sampler.decodings[row].output.generation_logits]

    def wait(self, raw_logits: dict[int, bytes]) -> StepResult:
        """Returns the samples. `raw_logits` has the model's own logits, by entry, for the requests that want them."""
        result = StepResult(self._entries, *self._pending.wait()) if self._pending else StepResult([], [], [])
        for i in self._wanting_logits:
            result.extras[i].logits = raw_logits[self._entries[i]]
        for entry, (mask, logits) in self._late.items():
            result.postponed.append(Postponed(entry, mask, partial(self._resume, entry, logits, raw_logits)))
        return result

    def _resume(self, entry: int, logits: Tensor, raw_logits: dict[int, bytes]) -> StepResult:
        return SamplesInFlight(self._sampler, self._step, [entry], logits).wait(raw_logits)


class DraftCheck:
    """Samples after each token of a step's drafts, exactly as later steps would have, so a draft changes no token.

    Most rows have all their positions sampled at once. One with a guide, penalties or bans goes a position at a time,
    since each draw depends on the token before.
    """

    def __init__(self, sampler: Sampler, step: Step, logits: Tensor) -> None:
        """Takes a row of `logits` for each draft token, in order."""
        self._sampler, self._step, self._logits = sampler, step, logits
        ends = list(accumulate(step.counts))
        self._drafts = {entry: step.tokens[ends[entry] - count : ends[entry]] for entry, count in step.drafts.items()}
        # A token is named by its entry and its offset in the draft.
        guesses = [(entry, offset) for entry, count in step.drafts.items() for offset in range(count)]
        self._logits_rows = {guess: i for i, guess in enumerate(guesses)}
        self._at_once = [guess for guess in guesses if sampler.is_stateless(step.rows[guess[0]])]
        self._samples = self._sample_after(self._at_once)

    def extend(self, result: StepResult) -> None:
        """Adds further samples to the step's first ones, for as long as a row samples what was drafted."""
        samples, ready = self._samples.wait({}), {guess: i for i, guess in enumerate(self._at_once)}
        latest, drafts = result, self._drafts
        for offset in range(max(self._step.drafts.values())):
            right = [
                (entry, offset)
                for entry, token in zip(latest.entries, latest.tokens, strict=True)
                if offset < len(drafts.get(entry, ())) and token == drafts[entry][offset]
            ]
            if not right:
                return
            latest = samples.select([ready[guess] for guess in right if guess in ready])
            if rest := [guess for guess in right if guess not in ready]:
                latest.extend(self._sample_after(rest).wait({}))
            result.extend(latest)

    def _sample_after(self, guesses: list[tuple[int, int]]) -> SamplesInFlight:
        logits = select_rows(self._logits, [self._logits_rows[guess] for guess in guesses])
        entries, num_accepted = [entry for entry, _ in guesses], [offset + 1 for _, offset in guesses]
        return SamplesInFlight(self._sampler, self._step, entries, logits, num_accepted)


def _places_of(
    step: Step, entries: list[int], num_accepted: list[int] | None
) -> tuple[list[int], list[int], list[int]]:
    """Returns each entry's row, the position that is to be sampled, and the token before that position."""
    firsts, sure_counts = list(accumulate(step.counts, initial=0)), step.sure_counts
    counts = [sure_counts[entry] for entry in entries]
    if num_accepted:
        counts = list(map(add, counts, num_accepted))
    positions = [step.starts[entry] + count for entry, count in zip(entries, counts, strict=True)]
    last_tokens = [step.tokens[firsts[entry] + count - 1] for entry, count in zip(entries, counts, strict=True)]
    return [step.rows[entry] for entry in entries], positions, last_tokens
