"""What the scheduler hands to the batcher: a step with its sequences, and counts for the stats."""

from dataclasses import dataclass, field

from tokenloom.messages.step import DraftStep, Step
from tokenloom.scheduler.state import Sequence


@dataclass(slots=True)
class Plan:
    """A step, and the sequences that its entries stand for."""

    step: Step
    sequences: list[Sequence]  # by entry: those that decode one token, then the contexts
    num_decoding: int
    draft_step: DraftStep | None = None  # what the draft model must run first. Until it is None, `step` is incomplete
    guesses: dict[Sequence, list[int]] = field(default_factory=dict)  # from the draft model
    is_drafting: bool = False  # the draft model follows some of its sequences

    @property
    def can_be_overlapped(self) -> bool:
        """Whether the next step may be planned before this one's tokens are read.

        Not if one of its requests needs each token on the host first, since that one would then miss every other step.
        A request with a callback is no obstacle: it sits out steps in any case, while the caller has its logits.
        """
        if self.is_drafting:
            return False
        requests = (self.sequences[entry].request for entry in self.step.sampled)
        return all(request.can_overlap or request.job.decoding.output.callback for request in requests)


@dataclass(slots=True)
class Tally:
    """What has happened since the stats were last read."""

    num_started: int = 0
    num_completed: int = 0
    num_paused: int = 0
    num_accepted: int = 0  # draft tokens
    queue_time_s: float = 0.0
    draft_time_s: float = 0.0  # in the draft model's steps
