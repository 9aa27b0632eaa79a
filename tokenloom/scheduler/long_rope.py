"""LongRoPE, which gives every position of a sequence other angles once the sequence is longer than a border.

Keys that were cached with the short angles are then of no use. A sequence that grows past the border is therefore
rewound and computed anew, and short and long sequences share no blocks.
"""

from dataclasses import dataclass, replace

from tokenloom.kvcache.table import Owner
from tokenloom.messages.job import Job
from tokenloom.messages.step import Step
from tokenloom.scheduler.state import Sequence


@dataclass(frozen=True, slots=True)
class LongRope:
    """Answers the scheduler's questions about the border. In a model without one, every sequence is short."""

    border: int | None

    def is_long(self, length: int) -> bool:
        return self.border is not None and length > self.border

    def may_rewind(self, job: Job) -> bool:
        """Whether the job's sequences start short and may have to be computed long."""
        return not self.is_long(len(job.prompt)) and self.is_long(job.decoding.stops.max_len - 1)

    def max_cached(self, job: Job, length: int) -> int:
        """Returns how many positions a table can come to hold that is opened for a sequence of this length."""
        longest = job.decoding.stops.max_len - 1  # the last token is never computed
        return longest if self.border is None or length > self.border else min(longest, self.border)

    def owner_for(self, owner: Owner, length: int) -> Owner:
        """Returns the owner for a table of a sequence of this length. Long ones have a scope of their own."""
        return replace(owner, scope=owner.scope.with_variant("long rope")) if self.is_long(length) else owner

    def add_to(self, step: Step, sequences: list[Sequence]) -> None:
        """Tells the ranks which of the step's sequences are long."""
        if self.border:
            step.long_rope = [sequence.context_len > self.border for sequence in sequences]
