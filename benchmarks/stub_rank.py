"""A rank with everything real but the model, which takes no time and always says 0."""

from collections.abc import Callable

from tokenloom.api.config import ExecutorConfig
from tokenloom.api.model_info import ModelInfo
from tokenloom.executor import rank
from tokenloom.workers.step import Limits, Step, StepResult


class StubRunner:
    def __init__(self, model: str, config: ExecutorConfig, report: Callable[[str], None]) -> None:
        rows = config.max_batch_size or 256
        self.limits = Limits(ModelInfo(30_000, 8192, []), rows, 8192, rows, num_blocks=200_000)

    def forward(self, step: Step) -> None:
        pass

    def sample(self, step: Step) -> StepResult:
        return StepResult(step.sampled, [0] * len(step.sampled), [-1.0] * len(step.sampled))


if __name__ == "__main__":
    rank.main(StubRunner)
