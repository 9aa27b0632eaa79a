"""Runs the trials of a rank's kernels, unless they have passed on this machine before."""

import torch

from tokenloom.api.errors import WorkerError, summary_of
from tokenloom.messages.reports import ReportProgress
from tokenloom.workers.startup.rank_device import RankDevice
from tokenloom.workers.startup.self_check.harness import Harness, MismatchError, Trial
from tokenloom.workers.startup.self_check.pass_record import PassRecord


def check_kernels(harness: Harness, trials: list[Trial], rank_device: RankDevice, report: ReportProgress) -> str | None:
    """Returns None if all trials pass or have passed before, and otherwise which kernel failed, and how."""
    if (record := PassRecord(harness, trials)).exists():
        return None
    report("Checking the CUDA kernels; the first run on a machine compiles them")
    failure = run_trials(harness, trials, rank_device)
    if failure is None:
        record.write()
    return failure


def run_trials(harness: Harness, trials: list[Trial], rank_device: RankDevice) -> str | None:
    """Runs trials until one fails, and describes that failure.

    Each trial reads its results back, so a CUDA fault shows in the trial that caused it.
    """
    for trial in trials:
        try:
            trial.run(harness)
        except MismatchError as mismatch:
            return f"the kernel {trial.kernel} {mismatch}"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if rank_device.has_faulted():
                raise WorkerError(
                    f"The kernel {trial.kernel} caused a CUDA fault in the self-check ({summary_of(error)}), and this "
                    'process can no longer use its GPU: set kernels="reference" with device="cuda"'
                ) from error
            return f"the kernel {trial.kernel} does not compile or launch ({summary_of(error)})"
    return None
