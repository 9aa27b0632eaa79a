"""The self-check's trials use each kernel in just the ways that the model does."""

from pathlib import Path

import pytest
import torch

import tokenloom as tl
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.workers.startup import backends
from tokenloom.workers.startup.rank_device import CPU
from tokenloom.workers.startup.self_check.harness import Harness
from tokenloom.workers.startup.self_check.kernel_check import run_trials

from helpers import Engine, prompt_of, request, tiny_model
from pooled_models import pooled, save_decoder, save_pooled, tiny_encoder, vectors_of
from selection import slow_except
from variants import BY_NAME, sample_request

LEAN = {"max_num_tokens": 8, "max_batch_size": 2, "kv_cache_config": tl.KvCacheConfig(max_tokens=256)}
PROMPT = prompt_of(11)
QUANTIZED = Path(__file__).parents[1] / "models" / "quantized"


def encodings_of(matrix):
    return [(part.format.is_quantized and part.format, part.scaling, part.shape) for part, _ in matrix.runs()]


class Noting(ReferenceKernels):
    """Notes what a compiler would be told of each call."""

    def __init__(self, uses):
        super().__init__(CPU, torch.float16)
        self.uses = uses

    def note(self, kernel, *facts):
        self.uses.add((kernel, *((x.dtype, x.shape[-1]) if torch.is_tensor(x) else x for x in facts)))

    def embed(self, ids, table, held, out, scale=1.0):
        self.note("embed", table.weights.shape, *encodings_of(table), out)
        super().embed(ids, table, held, out, scale)

    def linear(self, x, matrix, out, lora_slots=None):
        max_lora_rank = lora_slots is not None and matrix.lora_table and matrix.lora_table.max_lora_rank
        epilogue = matrix.bias, matrix.activation, matrix.gated, matrix.gate_clamp, matrix.soft_cap
        self.note("linear", x, out, *encodings_of(matrix), *epilogue, max_lora_rank or 0)
        super().linear(x, matrix, out, lora_slots)

    def route(self, logits, router, positions):
        self.note("route", logits, *vars(router).values())
        return super().route(logits, router, positions)

    def mix_experts(self, x, routing, up, down, out, adds):
        self.note("mix_experts", x, routing.experts, len(up.members), adds)
        super().mix_experts(x, routing, up, down, out, adds)

    def scale(self, x, factors):
        self.note("scale", x, factors)
        super().scale(x, factors)

    def add_norm(self, updates, residual, norm, out, update_norm=None):
        fields = [field for each in (norm, update_norm) for field in (vars(each).values() if each else [None])]
        self.note("add_norm", updates is not None and len(updates), residual, out, *fields)
        super().add_norm(updates, residual, norm, out, update_norm)

    def convolve(self, x, batch, convolution, states, out):
        self.note("convolve", x, states, out, len(convolution.weights), *vars(convolution).values(), batch.is_decoding)
        super().convolve(x, batch, convolution, states, out)

    def recur(self, qkv, gates, batch, recurrence, states, out):
        self.note("recur", qkv, gates, states, out, *vars(recurrence).values())
        super().recur(qkv, gates, batch, recurrence, states, out)

    def gated_norm(self, x, gate, norm):
        self.note("gated_norm", x, gate, *vars(norm).values())
        super().gated_norm(x, gate, norm)

    def attend(self, qkv, batch, attention, cache, out):
        heads = attention.num_heads, attention.num_kv_heads, attention.head_size, attention.head_gains, attention.rope
        scores = bool(attention.window), attention.soft_cap, attention.alibi_slopes, attention.distance_bias
        scores += attention.sinks, attention.norms_values, attention.is_read_only, attention.latent_size
        step = batch.lengths is None, batch.rope_positions is None, batch.is_decoding
        self.note("attend", qkv, cache.keys.stride(1), *step, *heads, *scores)
        super().attend(qkv, batch, attention, cache, out)


@pytest.mark.parametrize("name", slow_except(BY_NAME, "gemma3_text 0", "gptj 0", "t5 0"))
def test_the_trials_use_the_kernels_just_as_the_model_does(name, tmp_path, monkeypatch):
    """A missing use would leave a kernel unchecked, and an extra one would be compiled in vain."""
    tiny_model(name.split()[0], **BY_NAME[name]).save_pretrained(tmp_path)
    assert_same_uses(monkeypatch, tmp_path, sample_request(name, max_tokens=2))


@pytest.mark.parametrize("name", slow_except(["encoder", "int8 encoder", "decoder without a head"], "encoder"))
def test_the_trials_of_a_model_that_only_pools(name, tmp_path, monkeypatch):
    folder = save_pooled(tmp_path, tiny_encoder()) if "encoder" in name else save_decoder(tmp_path, has_head=False)[0]
    assert_same_uses(monkeypatch, folder, pooled(prompt_of(5)), quantization="int8" if "int8" in name else None)


@pytest.mark.parametrize(
    "name", slow_except(["gptq-4-32-dynamic", "ct-groups", "fp8-experts", "mxfp4", "modelopt-nvfp4"], "ct-groups")
)
def test_the_trials_have_the_encodings_of_a_quantized_checkpoint(name, monkeypatch):
    assert_same_uses(monkeypatch, QUANTIZED / name, request(PROMPT, 2))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_trials_have_the_encodings_of_weights_rounded_at_load(is_tied, tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=1, tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    assert_same_uses(monkeypatch, tmp_path, request(PROMPT, 2), quantization="int4")


@pytest.mark.slow
def test_the_trials_have_the_encodings_of_a_mixed_gguf_file(tmp_path, monkeypatch):
    from gguf_files import write_gguf  # `pytest -m gpu` does without the gguf package

    write_gguf(path := tmp_path / "model.gguf", "qwen 2")
    assert_same_uses(monkeypatch, path, request(PROMPT, 2))


def assert_same_uses(monkeypatch, model, sent, **fields):
    in_trials, in_model = set(), set()

    def confirm_kernels(config, rank_device, world, dtype, trials, report):
        assert run_trials(Harness(Noting(in_trials), is_invariant=False), trials, rank_device) is None
        return "reference"

    monkeypatch.setattr("tokenloom.workers.startup.loading.confirm_kernels", confirm_kernels)
    monkeypatch.setattr(backends, "ReferenceKernels", lambda *_: Noting(in_model))
    engine = Engine(model, kernels="reference", **LEAN, **fields)
    vectors_of(engine, [sent]) if sent.pooling_config else engine.run(sent)
    assert in_trials == in_model
