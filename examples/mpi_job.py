"""One model across all the ranks of an MPI job. Every rank runs this script, and the leader alone sends requests.

mpirun -n 2 python examples/mpi_job.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import tokenloom as tl

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--pp", type=int, help="pipeline stages; the ranks of each divide its tensors")
args = parser.parse_args()

config = tl.ExecutorConfig(parallel_config=tl.ParallelConfig(pipeline_parallel_size=args.pp))
with tl.Executor(args.model, executor_config=config) as executor:
    if executor.can_enqueue_requests():
        ids = executor.enqueue_requests([tl.Request([1, 2, token], max_tokens=8) for token in (3, 4, 5)])
        for (response,) in executor.await_responses(ids):
            print(response.result.output_token_ids[0])
