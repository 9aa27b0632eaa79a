"""A program as it would be written for TensorRT-LLM. Run it unchanged:

tokenloom run examples/trtllm_program.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import datetime
from pathlib import Path

import tensorrt_llm
import tensorrt_llm.bindings.executor as trtllm

parser = argparse.ArgumentParser()
parser.add_argument("model_path")
parser.add_argument("--beam_width", type=int, default=1)
args = parser.parse_args()

config = trtllm.ExecutorConfig(args.beam_width, max_queue_size=0)
worker = Path(tensorrt_llm.__file__).parent / "bin" / "executorWorker"
config.parallel_config = trtllm.ParallelConfig(
    trtllm.CommunicationType.MPI,
    trtllm.CommunicationMode.ORCHESTRATOR,
    orchestrator_config=trtllm.OrchestratorConfig(True, str(worker)),
)
executor = trtllm.Executor(args.model_path, trtllm.ModelType.DECODER_ONLY, config)

if executor.can_enqueue_requests():
    sampling = trtllm.SamplingConfig(args.beam_width, random_seed=1)
    request = trtllm.Request(input_token_ids=[1, 2, 3, 4], max_new_tokens=10, sampling_config=sampling)
    request_id = executor.enqueue_request(request)
    for response in executor.await_responses(request_id, datetime.timedelta(seconds=60)):
        print(response.result.output_token_ids)
