"""Makes the calls of TensorRT-LLM's LLM examples, which never ask for their rank. It prints tokens as JSON."""

import asyncio
import json
import sys

from tensorrt_llm import LLM, SamplingParams, mpi_barrier, mpi_world_size
from tensorrt_llm.llmapi import BuildConfig, CudaGraphConfig, GuidedDecodingParams, KvCacheConfig
from tensorrt_llm.runtime.model_runner_cpp import ModelRunnerCpp

model, *prompts = sys.argv[1:]


def show(name, results):
    print(json.dumps({name: [[output.token_ids for output in each.outputs] for each in results]}), flush=True)


async def stream(llm, prompt):
    async for result in llm.generate_async(prompt, SamplingParams(max_tokens=8), streaming=True):  # noqa: B007
        pass
    return result


async def stream_all(llm):
    return await asyncio.gather(*(stream(llm, prompt) for prompt in prompts))


def first():
    cache = KvCacheConfig(free_gpu_memory_fraction=0.1, host_cache_size=1 << 20)
    graphs = CudaGraphConfig(batch_sizes=[1, 2], enable_padding=True)
    llm = LLM(model=model, tensor_parallel_size=mpi_world_size(), kv_cache_config=cache, cuda_graph_config=graphs)
    show("streamed", asyncio.run(stream_all(llm)))
    show("greedy", llm.generate(prompts, SamplingParams(max_tokens=8)))


def second():
    build_config = BuildConfig()
    build_config.max_beam_width = 3
    build_config.plugin_config.use_paged_context_fmha = True
    with LLM(model=model, build_config=build_config, guided_decoding_backend="xgrammar") as llm:
        show("beams", llm.generate(prompts, SamplingParams(max_tokens=8, n=3, use_beam_search=True, length_penalty=1)))
        guide = GuidedDecodingParams(json='{"const": {"ok": true}}')
        answer = llm.generate(prompts[0], sampling_params=SamplingParams(max_tokens=50, guided_decoding=guide))
        print(json.dumps({"guided": json.loads(answer.outputs[0].text)}))


first()
mpi_barrier()
second()
print(json.dumps({"runner": ModelRunnerCpp.from_dir(model).vocab_size}))
