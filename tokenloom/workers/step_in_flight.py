"""A step on rank 0, from its launch until its result is read.

All work is first queued on the device and read back later, so that a GPU can be given the next step in between.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from operator import add

import numpy as np
from torch import Tensor

from tokenloom.kernels.transfer import download, upload
from tokenloom.messages.step import Postponed, PromptScores, RowFork, RowStart, Step, StepResult
from tokenloom.models.pooling.pooler import Pooler
from tokenloom.sampling.sampler import Sampler
from tokenloom.workers.model_worker import ModelWorker


class StepInFlight:
    """A step that the other ranks have been told of. `wait` returns its result."""

    def __init__(
        self,
        step: Step,
        worker: ModelWorker,
        sampler: Sampler,
        pooler: Pooler | None,
        wait_until_sent: Callable[[], None],
    ) -> None:
        self._step, self._worker, self._sampler, self._wait_until_sent = step, worker, sampler, wait_until_sent
        self._pooler, self._device = pooler, worker.kernels.device
        self._has_started = False

    def start(self) -> None:
        """Queues the forward pass and the sampling. It waits for the device only if a prompt's scores are wanted."""
        step, sampler, self._has_started = self._step, self._sampler, True
        self._wait_until_sent()
        self._encoder_outputs = _Downloads(self._worker.forward(step, sampler.drawn))
        for change in step.row_changes:
            match change:
                case RowStart(row, decoding, sequence_index, tokens):
                    sampler.start(row, decoding, sequence_index, tokens)
                case RowFork(parent, row):
                    sampler.fork(parent, row)
        self._prompt_scores = [(entry, x) for entry, following in step.scored for x in self._score(entry, following)]
        self._pooled = _HiddenStates(step, self._worker, sampler) if step.pooled else None

        entries = step.sampled
        logits, draft_logits = self._worker.sampled_logits(step).tensor_split([len(entries)])
        options = [sampler.decodings[step.rows[entry]].output for entry in entries]
        # The sampler overwrites the logits, so those that the caller is to see are copied first.
        shown = [i for i, each in enumerate(options) if each.callback or each.generation_logits]
        copies = logits[upload(shown, self._device)] if shown else ()
        self._raw_logits = _Downloads({entries[i]: row for i, row in zip(shown, copies, strict=True)})
        self._deferred = [entries[i] for i in shown if options[i].callback]
        now = [i for i, each in enumerate(options) if not each.callback]
        chosen = logits if len(now) == len(logits) else logits[upload(now, self._device)]
        self._samples = SamplesInFlight(sampler, step, [entries[i] for i in now], chosen)
        self._check = _DraftCheck(sampler, step, draft_logits) if step.drafts else None

    def wait(self) -> StepResult:
        """Returns the step's result, after starting the step if that has not been done."""
        if not self._has_started:
            self.start()
        raw = self._raw_logits.wait()
        result = self._samples.wait(raw)
        if self._check:
            self._check.extend(result)
        result.prompt_scores, result.encoder_outputs = self._prompt_scores, self._encoder_outputs.wait()
        result.deferred = {entry: raw[entry] for entry in self._deferred}
        if self._pooled and self._pooler:
            self._pooled.pool_into(result, self._pooler)
        return result

    def _score(self, entry: int, following: list[int]) -> Iterator[PromptScores]:
        """Yields the logits or log probs that a request wants for this step's chunk of its prompt, part by part."""
        step, num_done = self._step, 0
        options = self._sampler.decodings[step.rows[entry]].output
        for logits in self._worker.prompt_logits(step, entry):
            scores = PromptScores(step.starts[entry] + num_done, _to_bytes(logits) if options.context_logits else b"")
            if options.prompt_log_probs and (targets := following[num_done : num_done + len(logits)]):
                scores.log_probs, scores.tops = self._sampler.score(logits[: len(targets)], targets, options.num_top)
            num_done += len(logits)
            yield scores


class SamplesInFlight:
    """The next token of some of a step's entries, queued on the device. `wait` reads them."""

    def __init__(
        self, sampler: Sampler, step: Step, entries: list[int], logits: Tensor, num_accepted: list[int] | None = None
    ) -> None:
        """Takes a row of `logits` for each of `entries`. With `num_accepted`, each follows so much of its draft."""
        firsts, sure_counts = list(accumulate(step.counts, initial=0)), step.sure_counts
        rows, counts = [step.rows[entry] for entry in entries], [sure_counts[entry] for entry in entries]
        if num_accepted:
            counts = list(map(add, counts, num_accepted))
        positions = [step.starts[entry] + count for entry, count in zip(entries, counts, strict=True)]
        last_tokens = [step.tokens[firsts[entry] + count - 1] for entry, count in zip(entries, counts, strict=True)]
        late = sampler.make_masks(rows, positions, last_tokens)
        # A row whose mask is slow keeps a copy of its logits, to be sampled alone when the mask has come.
        # Within a draft it just stops, since it has a token from this step and the next will run it again.
        self._late = {entries[i]: (mask, logits[i : i + 1].clone()) for i, mask in late.items() if not num_accepted}
        self._sampler, self._step = sampler, step
        if late:
            now = [i for i in range(len(entries)) if i not in late]
            entries, rows, positions, last_tokens = (
                [x[i] for i in now] for x in (entries, rows, positions, last_tokens)
            )
            logits = logits[upload(now, logits.device)]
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


class _DraftCheck:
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
        logits, rows = self._logits, [self._logits_rows[guess] for guess in guesses]
        chosen = logits if len(rows) == len(logits) else logits[upload(rows, logits.device)]
        entries, num_accepted = [entry for entry, _ in guesses], [offset + 1 for _, offset in guesses]
        return SamplesInFlight(self._sampler, self._step, entries, chosen, num_accepted)


class _HiddenStates:
    """The hidden states of a step's pooled entries, on their way to the host."""

    def __init__(self, step: Step, worker: ModelWorker, sampler: Sampler) -> None:
        # Looked up now: by the time of the wait, the next step may have given these rows to others.
        self._options = {entry: sampler.decodings[step.rows[entry]].output for entry in step.pooled}
        self._ends = list(accumulate(stop - start for start, stop in step.pooled.values()))
        self._wait = download(worker.pooled_hidden(step))

    def pool_into(self, result: StepResult, pooler: Pooler) -> None:
        """Adds each entry's vector to a result, and its hidden states if its request wants them."""
        (hidden,) = self._wait()
        texts = np.split(hidden.float().numpy(), self._ends[:-1])
        for (entry, options), text in zip(self._options.items(), texts, strict=True):
            assert options.pooling is not None
            result.pooled[entry] = pooler(text, options.pooling)
            if options.encoder_output:
                result.hidden_states[entry] = text.tobytes()


class _Downloads:
    """Tensors on their way to the host. `wait` returns their bytes, under the same keys."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        self._keys, self._wait = list(tensors), download(*tensors.values()) if tensors else list

    def wait(self) -> dict[int, bytes]:
        return dict(zip(self._keys, map(_to_bytes, self._wait()), strict=True))


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
