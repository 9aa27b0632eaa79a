"""What the scheduler hands to the batcher: a step with its sequences, and counts for the stats."""

from dataclasses import dataclass

from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence


@dataclass(slots=True)
class Plan:
    step: Step
    sequences: list[Sequence]  # by entry: those that decode one token, then the contexts
    num_decoding: int

    @property
    def can_be_overlapped(self) -> bool:
        """Whether running ahead would leave some of its sequences out of every other step. Callbacks only lag."""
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
