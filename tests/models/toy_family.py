"""A family with two kinds of block that the package does not know, and the same model in plain torch.

Its first layer is Llama's attention and a `Bottleneck`. The second is a `RunningMean` and Llama's MLP. The third is a
`Bottleneck` alone, so it needs no cache. As a program, this file is `variants.py` with the family added.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

from tokenloom.kernels.interface import Activation, Attention
from tokenloom.models import spec_cache
from tokenloom.models.blocks.base import Block, BlockNames, BlockSpec, Buffer, TensorSpec
from tokenloom.models.blocks.uses import AttentionUse
from tokenloom.models.cache import CacheSpec
from tokenloom.models.families import FAMILIES, llama
from tokenloom.models.matrix import LoraTarget, MatrixSpec
from tokenloom.models.spec import LayerSpec
from tokenloom.models.split import whole

import variants
from tiny_models import tiny_model

NARROW, WIDE = 14, 37  # of a bottleneck
NUM_HEADS, HEAD_SIZE = 3, 8  # of a running mean; it shares the KV pool with Llama's attention, whose KV heads these are


@dataclass(frozen=True, kw_only=True)
class BottleneckSpec(BlockSpec):
    """Describes `out(relu(widen(tanh(narrow(x)))))`. Every rank computes all of the narrow part."""

    def matrices(self, split):
        hidden, narrow, wide = whole(self.hidden_size), whole(NARROW), split.cut(WIDE)
        target = LoraTarget({})  # PEFT's adapters go by the module's name; TensorRT-LLM has no ids for these
        return {
            "narrow": MatrixSpec([("layers.{}.mlp.narrow", narrow)], hidden, True, Activation.TANH, lora=target),
            "widen": MatrixSpec([("layers.{}.mlp.widen", wide)], narrow, False, Activation.RELU, lora=target),
            "out": MatrixSpec([("layers.{}.mlp.out", hidden)], wide, split.tp_rank == 0, lora=target),
        }

    def buffers(self, split):
        return [Buffer("narrow", NARROW), Buffer("wide", len(split.cut(WIDE).held))]

    def build(self, weights, context):
        return Bottleneck(weights, *self.buffers(context.split))


class Bottleneck(Block):
    def __init__(self, weights, narrow, wide):
        super().__init__(weights)
        self._narrow, self._wide = narrow, wide

    def forward(self, x, forward_pass, cache):
        forward_pass.linear(x, self.weights.matrices["narrow"], narrow := forward_pass.buffer(self._narrow))
        forward_pass.linear(narrow, self.weights.matrices["widen"], wide := forward_pass.buffer(self._wide))
        return wide


@dataclass(frozen=True, kw_only=True)
class RunningMeanSpec(BlockSpec):
    """Describes a mean of the values so far, in which each head forgets the past at a learned rate."""

    def matrices(self, split):
        hidden, values = whole(self.hidden_size), split.cut(NUM_HEADS, HEAD_SIZE).scaled(HEAD_SIZE)
        return {
            "value": MatrixSpec([("layers.{}.self_attn.value", values)], hidden, lora=LoraTarget({})),
            "out": MatrixSpec([("layers.{}.self_attn.out", hidden)], values, lora=LoraTarget({})),
        }

    def tensors(self, split):
        return {"rates": TensorSpec("layers.{}.self_attn", (split.cut(NUM_HEADS, HEAD_SIZE),), "rates")}

    def buffers(self, split):
        width = self._num_heads(split) * HEAD_SIZE
        return [Buffer("zeros_and_values", 3 * width), Buffer("mean", width)]

    def cache_spec(self, split):
        return CacheSpec(self._num_heads(split), HEAD_SIZE)

    def attention_use(self, split):
        return AttentionUse(self._num_heads(split), has_alibi=True)

    def build(self, weights, context):
        count = self._num_heads(context.split)
        attention = Attention(count, count, HEAD_SIZE, scale=1.0, alibi_slopes=weights.tensors["rates"].abs())
        return RunningMean(weights, attention, *self.buffers(context.split))

    def _num_heads(self, split):
        return len(split.cut(NUM_HEADS, HEAD_SIZE).held)


class RunningMean(Block):
    """Runs as attention whose queries and keys are never written, and so stay zero."""

    def __init__(self, weights, attention, qkv, mean):
        super().__init__(weights)
        self._attention, self._qkv, self._mean = attention, qkv, mean

    def forward(self, x, forward_pass, cache):
        qkv, mean = forward_pass.buffer(self._qkv), forward_pass.buffer(self._mean)
        forward_pass.linear(x, self.weights.matrices["value"], qkv[:, -self._mean.width :])
        batch = forward_pass.kernels.plan(forward_pass.batch, self._attention)._replace(block_table=cache.block_table)
        forward_pass.kernels.write_and_attend(qkv, batch, self._attention, cache.layer, mean)
        return mean


def describe(config):
    bottleneck = BottleneckSpec(names=BlockNames(norm=llama.MLP.norm), hidden_size=config.hidden_size)
    running_mean = RunningMeanSpec(names=BlockNames(norm=llama.ATTENTION.norm), hidden_size=config.hidden_size)
    layers = (llama.attention_of(config), bottleneck), (running_mean, llama.mlp_of(config)), (bottleneck,)
    return llama.model_of(config, map(LayerSpec, layers))


def register(monkeypatch, folder):
    """Has this family take Llama's configs, and keeps its specs out of the user's cache."""
    monkeypatch.setitem(FAMILIES, "llama", describe)
    monkeypatch.setattr(spec_cache, "FOLDER", folder)


class TorchBottleneck(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.narrow, self.widen = nn.Linear(size, NARROW), nn.Linear(NARROW, WIDE, bias=False)
        self.out = nn.Linear(WIDE, size)

    def forward(self, x):
        return self.out(self.widen(self.narrow(x).tanh()).relu())


class TorchRunningMean(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.value = nn.Linear(size, NUM_HEADS * HEAD_SIZE, bias=False)
        self.out = nn.Linear(NUM_HEADS * HEAD_SIZE, size, bias=False)
        self.rates = nn.Parameter(torch.tensor([0.05, -0.7, 0.2]))

    def forward(self, hidden_states, **_):
        positions = torch.arange(hidden_states.shape[1])
        ages = positions[:, None] - positions
        shares = (-self.rates.abs()[:, None, None] * ages).masked_fill(ages < 0, -torch.inf).softmax(-1)
        values = self.value(hidden_states).unflatten(-1, (NUM_HEADS, HEAD_SIZE))
        return self.out(torch.einsum("hqk,bkhd->bqhd", shares, values).flatten(2)), None


class NoAttention(nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


def toy_model():
    """Returns the family's model in torch, the same at each call."""
    model = tiny_model()
    (first, second, third), size = model.model.layers, model.config.hidden_size
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        first.mlp, second.self_attn = TorchBottleneck(size), TorchRunningMean(size)
        third.self_attn, third.mlp = NoAttention(), TorchBottleneck(size)
    return model


if __name__ == "__main__":
    with TemporaryDirectory() as specs:
        register(pytest.MonkeyPatch(), Path(specs))
        variants.main()
