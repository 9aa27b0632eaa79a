"""Makes the calls of TensorRT-LLM's run.py. It prints each sequence's new tokens as JSON."""

import argparse
import json

import tensorrt_llm
import tensorrt_llm.profiler
import torch
from tensorrt_llm._utils import mpi_barrier, mpi_world_size, supports_inflight_batching
from tensorrt_llm.builder import get_engine_version
from tensorrt_llm.logger import logger
from tensorrt_llm.runtime import PYTHON_BINDINGS, ModelRunner, ModelRunnerCpp
from transformers import AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("seq2seq_model")
parser.add_argument("texts", nargs="+")
args = parser.parse_args()

rank = tensorrt_llm.mpi_rank()
logger.set_level("info")
assert PYTHON_BINDINGS and supports_inflight_batching(args.model) and get_engine_version(args.model)
tokenizer = AutoTokenizer.from_pretrained(args.model)
if mpi_world_size() > 1:
    mpi_barrier()
prompts = [torch.tensor(tokenizer.encode(text), dtype=torch.int32) for text in args.texts]

FOR_BOTH = {"lora_dir": None, "rank": rank, "debug_mode": False, "lora_ckpt_source": "hf", "gpu_weights_percent": 1}
FOR_BOTH |= {"max_output_len": 8, "enable_context_fmha_fp32_acc": False}
FOR_CPP = {"max_batch_size": len(prompts), "max_input_len": max(map(len, prompts)), "max_beam_width": 3}
FOR_CPP |= dict.fromkeys(["max_attention_window_size", "sink_token_length", "max_tokens_in_paged_kv_cache"])
FOR_CPP |= {"kv_cache_enable_block_reuse": True, "kv_cache_free_gpu_memory_fraction": 0.1, "multi_block_mode": True}
FOR_CPP |= dict.fromkeys(["enable_chunked_context", "cuda_graph_mode", "use_variable_beam_width_search"], False)
UNSET = """encoder_input_ids encoder_input_features encoder_output_lengths max_attention_window_size sink_token_length
    num_return_sequences beam_width_array stop_words_list bad_words_list lora_uids prompt_table prompt_tasks
    no_repeat_ngram_size medusa_choices eagle_choices input_token_extra_ids language_adapter_uids"""
DEFAULTS = dict.fromkeys(UNSET.split()) | {"max_new_tokens": 8, "end_id": tokenizer.eos_token_id, "pad_id": 0}
DEFAULTS |= {"temperature": 1.0, "top_k": 1, "top_p": 0.0, "num_beams": 1, "length_penalty": 1.0, "early_stopping": 1}
DEFAULTS |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_p": 0.0}
DEFAULTS |= {"random_seed": 0, "output_sequence_lengths": True, "return_dict": True, "output_log_probs": False}
DEFAULTS |= {"return_all_generated_tokens": False, "fail_fast_on_attention_window_too_large": False}


def show(name, runner, inputs, **options):
    tensorrt_llm.profiler.start(name)
    outputs = runner.generate(batch_input_ids=inputs, **DEFAULTS | options)
    if options.get("streaming"):
        *_, outputs = [None, *outputs]
    tensorrt_llm.profiler.stop(name)
    if rank == 0:
        logger.info(f"{name} took", tensorrt_llm.profiler.elapsed_time_in_sec(name))
        rows = zip(inputs, outputs["output_ids"], outputs["sequence_lengths"], strict=True)
        tokens = [[ids[len(x) : end].tolist() for ids, end in zip(*beams, strict=True)] for x, *beams in rows]
        print(json.dumps({name: tokens}), flush=True)


runner = ModelRunnerCpp.from_dir(engine_dir=args.model, is_enc_dec=False, **FOR_BOTH, **FOR_CPP)
show("greedy", runner, prompts)
show("streamed", runner, prompts, streaming=True)
show("beams", runner, prompts, num_beams=3)
show("streamed beams", runner, prompts, num_beams=3, streaming=True, return_all_generated_tokens=True)
banned = tensorrt_llm.runtime.decode_words_list([[" the", " a"]] * len(prompts), tokenizer)
show("banned", runner, prompts, bad_words_list=banned)
del runner

show("python session", ModelRunner.from_dir(engine_dir=args.model, **FOR_BOTH), prompts, streaming=True)

runner = ModelRunnerCpp.from_dir(
    args.seq2seq_model, is_enc_dec=True, cross_kv_cache_fraction=0.5, **FOR_BOTH, **FOR_CPP
)
show("seq2seq", runner, [torch.tensor([0])] * len(prompts), encoder_input_ids=[x % 100 for x in prompts], end_id=-1)
