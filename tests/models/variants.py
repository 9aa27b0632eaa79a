"""A tiny model for each family and each switch of its config.

As a program under mpirun, `variants.py TP PP FOLDER...` runs each in one set of processes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import tokenloom as tl
from tokenloom.workers.distributed.launcher import current_launch
from tokenloom.workers.distributed.process_group import ProcessGroup

from helpers import Engine, prompt_of, request

WINDOW = {"sliding_window": 7}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}


def long_rope(pairs, length, **more):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)], "long_factor": [2.0 + i for i in range(pairs)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": length, **factors, **more}
    return {"rope_parameters": rope, "original_max_position_embeddings": length}


# The first of a family has the most of what is peculiar to it.
VARIANTS = {
    "llama": [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "hidden_act": "gelu"},
        {},
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
        {"rope_parameters": YARN},
    ],
    "gpt2": [
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"},
        {"reorder_and_upcast_attn": True},
        {"scale_attn_weights": False, "tie_word_embeddings": False},
    ],
    "gptj": [{}, {"rotary_dim": 10, "n_inner": 50, "tie_word_embeddings": True, "layer_norm_epsilon": 0.1}],
    "gpt_neox": [
        {},
        {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True, "rotary_pct": 1.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rotary_pct": 0.5, "rotary_emb_base": 100},
    ],
    "opt": [
        {"do_layer_norm_before": False, "word_embed_proj_dim": 20},
        {},
        {"_remove_final_layer_norm": True, "enable_bias": False, "tie_word_embeddings": False},
        {"layer_norm_elementwise_affine": False, "activation_function": "gelu"},
    ],
    "bloom": [
        {"apply_residual_connection_post_layernorm": True},
        {"n_head": 4, "tie_word_embeddings": False},
        {"slow_but_exact": True, "pretraining_tp": 2},
    ],
    "mistral": [WINDOW | {"head_dim": 12}, {"sliding_window": None}],
    "qwen2": [WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, WINDOW | {"rope_parameters": YARN}],
    "qwen3": [WINDOW | {"use_sliding_window": True, "max_window_layers": 2, "attention_bias": True}, {}],
    "phi3": [WINDOW | long_rope(3, 8, partial_rotary_factor=0.75), long_rope(4, 100, attention_factor=1.3), {}],
    "gemma2": [
        WINDOW | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
        {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    ],
    "gemma3_text": [
        WINDOW | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.7, "tie_word_embeddings": False},
    ],
    "t5": [
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
        {"feed_forward_proj": "gated-silu", "num_layers": 3, "num_decoder_layers": 1},
    ],
}


def sample_request(name, length=21, max_tokens=8, **options):
    source = {"encoder_input_token_ids": prompt_of(length + 2)} if "t5" in name else {}
    return request(prompt_of(length), max_tokens, **source, **options)


def run_across_ranks(program, tp_size, pp_size, folders):
    """Runs a program that calls `main` under MPI. For each folder, returns a greedy run, its repeat, and two beams."""
    job = [Path(sys.executable).with_name("mpiexec"), "-n", tp_size * pp_size, sys.executable, program]
    command = list(map(str, [*job, tp_size, pp_size, *folders]))
    tests = Path(__file__).parents[1]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tests.parent, tests]))}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def main():
    world, (tensor, pipeline, *folders) = ProcessGroup(current_launch()), sys.argv[1:]
    parallel = tl.ParallelConfig(tensor_parallel_size=int(tensor), pipeline_parallel_size=int(pipeline))
    for folder in folders:
        engine = Engine(folder, world, parallel_config=parallel, max_num_tokens=16, max_beam_width=2)
        if world.rank:
            engine.runner.follow()
        else:
            name = folder.rpartition("/")[2]
            print(json.dumps([engine.run(sample_request(name, beam_width=width)) for width in (1, 1, 2)]))
            engine.runner.close()


if __name__ == "__main__":
    main()
