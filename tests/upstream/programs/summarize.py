"""Makes the calls of TensorRT-LLM's summarize.py. It prints each text's summary and perplexity as JSON."""

import json
import sys

import tensorrt_llm
import tensorrt_llm.profiler as profiler
import torch
from tensorrt_llm._utils import mpi_broadcast, str_dtype_to_torch
from tensorrt_llm.logger import logger
from tensorrt_llm.models.qwen.utils import make_context  # noqa: F401
from tensorrt_llm.runtime import ModelRunnerCpp
from tensorrt_llm.tools.ppl import ppl
from transformers import AutoTokenizer

model, *texts = sys.argv[1:]
rank, tokenizer = tensorrt_llm.mpi_rank(), AutoTokenizer.from_pretrained(model)
sizes = {"max_batch_size": 1, "max_input_len": 50, "max_output_len": 8, "max_beam_width": 1}
runner = ModelRunnerCpp.from_dir(engine_dir=model, rank=rank, gather_generation_logits=True, **sizes)
assert runner.gather_context_logits and runner.dtype == str_dtype_to_torch("float32")

for text in texts:
    prompt = tokenizer.encode(text, return_tensors="pt").squeeze(0)
    profiler.start("tensorrt_llm")
    outputs = runner.generate(
        [prompt],
        max_new_tokens=8,
        end_id=tokenizer.eos_token_id,
        pad_id=tokenizer.eos_token_id,
        top_k=1,
        top_p=0.0,
        lookahead_config=None,
        output_sequence_lengths=True,
        output_generation_logits=True,
        return_dict=True,
    )
    profiler.stop("tensorrt_llm")
    assert mpi_broadcast(text if rank == 0 else None, 0) == text
    if rank == 0:
        ids, length = outputs["output_ids"][0], outputs["sequence_lengths"][0, 0]
        (summary,) = tokenizer.batch_decode(ids[:, len(prompt) :], skip_special_tokens=True)
        generated = outputs["generation_logits"][0, 0, 1 : length - len(prompt)]
        perplexity = ppl(torch.cat([outputs["context_logits"][0], generated]), ids[0, 1:length])
        print(json.dumps({text: [summary, perplexity]}), flush=True)
    else:
        assert outputs == []
del runner
logger.debug(f"It took {profiler.elapsed_time_in_sec('tensorrt_llm'):.3f} s")
