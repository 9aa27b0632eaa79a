"""A rank with everything real but the model, which takes no time and always says 0."""

from dataclasses import dataclass

from tokenloom.api.model_info import ModelInfo
from tokenloom.messages.commands import Setup
from tokenloom.messages.control import ControlRequest
from tokenloom.messages.limits import Limits
from tokenloom.messages.reports import ReportProgress
from tokenloom.messages.step import Step, StepResult
from tokenloom.workers import spawned_rank
from tokenloom.workers.distributed.process_group import ProcessGroup


@dataclass
class StubStep:
    sampled: list[int]

    def wait(self) -> StepResult:
        return StepResult(self.sampled, [0] * len(self.sampled), [-1.0] * len(self.sampled))


class StubRunner:
    compile = read_adapter = None

    def __init__(self, setup: Setup, world: ProcessGroup, report: ReportProgress) -> None:
        self.runner, rows = self, setup.config.max_batch_size or 256
        self.limits = Limits(ModelInfo(30_000, 8192, []), rows, 8192, rows, num_blocks=200_000)

    def launch(self, step: Step) -> StubStep:
        return StubStep(step.sampled)

    def control(self, request: ControlRequest) -> None:
        pass

    def close(self) -> None:
        pass


if __name__ == "__main__":
    spawned_rank.main(StubRunner)
