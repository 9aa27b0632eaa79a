"""Decides whether ranks are spawned or already launched, from how the program was started."""

from tokenloom.api.config import ExecutorConfig, ParallelConfig
from tokenloom.executor.launch import peers
from tokenloom.executor.launch.leader_mode import LaunchedRank
from tokenloom.executor.launch.spawn import SpawnedRanks
from tokenloom.workers.distributed.failed_exit import end_job_on_failure
from tokenloom.workers.distributed.launcher import current_launch, may_have_peers, start_mpi
from tokenloom.workers.distributed.process_group import ProcessGroup

Ranks = SpawnedRanks | LaunchedRank

# The command line sets this from --tp and --pp. It fills in the sizes that a program leaves unset.
default_sizes = ParallelConfig()

if may_have_peers():
    end_job_on_failure()  # at import, because a rank may fail before it builds its first executor


def may_run_a_rank_here() -> bool:
    """Whether an executor may run its rank on a thread of this process. It does not start MPI."""
    return may_have_peers()


def place(config: ExecutorConfig) -> Ranks | None:
    """Fills in the config's parallel sizes, and returns the ranks for the supervisor to start.

    It returns None in a launched process that is not among `participant_ids`. `communication_mode` has no say.
    """
    parallel = config.parallel_config or ParallelConfig()
    parallel.tensor_parallel_size = parallel.tensor_parallel_size or default_sizes.tensor_parallel_size
    parallel.pipeline_parallel_size = parallel.pipeline_parallel_size or default_sizes.pipeline_parallel_size
    config.parallel_config, launch = parallel, current_launch()
    if config.model_impl == "transformers":
        config.refuse_native_only('model_impl is "transformers"')

    num_launched = launch.size if launch else 1
    if max(parallel.participant_ids or [0]) >= num_launched:
        raise parallel.invalid("participant_ids", f"this job has {num_launched} rank(s); start it with mpirun -n N")
    if launch is None or launch.size == 1:
        return SpawnedRanks((parallel.tensor_parallel_size or 1) * (parallel.pipeline_parallel_size or 1), config)
    if parallel.participant_ids and launch.rank not in parallel.participant_ids:
        start_mpi(launch)  # MPI's start on the other ranks waits for this one too
        return None
    if not parallel.participant_ids:
        peers.summons.meet(peers.EXECUTOR)
    return LaunchedRank(ProcessGroup(launch, parallel.participant_ids))
