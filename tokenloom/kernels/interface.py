"""What a model and the sampler may ask of a back end.

Kernels write into buffers that the caller owns and read the batch from tensors, so a back end can record a
forward pass once and replay it. Activations are [tokens, width], with contiguous rows and any row stride.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tokenloom.kernels.lora_table import LoraTable


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    GELU_QUICK = 5
    GELU_CLIPPED = 6
    RELU_SQUARED = 7
    RELU_6 = 8
    RELU_LEAKY = 9
    SIGMOID = 10
    TANH = 11
    MISH = 12
    HARDSWISH = 13
    LAPLACE = 14


@dataclass(frozen=True)
class Matrix:
    """A linear layer in its back end's own layout. A gated one computes `activation(gate) * up`."""

    weights: Tensor
    bias: Tensor | None
    activation: Activation
    gated: bool
    soft_cap: float = 0.0  # if set, each output y becomes cap * tanh(y / cap)
    scales: Tensor | None = None  # of int8 weights
    bank: LoraTable | None = None


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width] float32
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not
    replaces_residual: bool = False


@dataclass(frozen=True)
class Attention:
    """A score is scaled, then capped, then biased."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # how many positions a token sees, its own included
    soft_cap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads]
    distance_bias: Tensor | None = None  # [heads, 2n + 1]: for keys from n after the query to n before, or further
    rope: Tensor | None = None  # [positions, 2, pairs]: cosines and sines; pair i is elements i and i + pairs
    head_gains: Tensor | None = None  # [query | key, head size]: an RMSNorm of each head, before RoPE
    head_eps: float = 0.0

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads


PADDING = -1  # the position of a token that only fills a bucket: it writes no cache, and its results are rubbish


class Batch(NamedTuple):
    """A ragged batch, all int32. The tokens of one sequence are adjacent and in order."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: each token's row of the block table
    block_table: Tensor  # [rows, blocks]
    lengths: Tensor | None = None  # [tokens]: if given, a token sees this many positions, not those up to its own
    angles: Tensor | None = None  # [tokens]: each token's row of the RoPE table, if that is not its position
    slots: Tensor | None = None  # [tokens]: each token's adapter, or NO_SLOT
    is_decoding: bool = False  # no sequence has more than one token
    plan: Any = None  # the back end's own, from `plan`


class LayerCache(NamedTuple):
    keys: Tensor  # [kv heads, blocks, *key block shape]
    values: Tensor  # [kv heads, blocks, *value block shape]
    tokens_per_block: int


class SamplingRow(NamedTuple):
    """One row's sampling settings, as stored in `SamplingTable.knobs`. The defaults change nothing."""

    temperature: float = 1.0
    top_k: float = 0  # 0 keeps all; 1 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    counts_row: float = 0  # of `SamplingTable.counts`; 0 for none
    bias_row: float = 0  # of `SamplingTable.biases`; 0 for none


class SamplingTable(NamedTuple):
    """Sampling state by stable row. Few rows have counts or a bias, so their knobs say where those are."""

    knobs: Tensor  # [rows, len(Knobs)] float32
    seeds: Tensor  # [rows] int64, holding the bits of a uint64
    counts: Tensor  # [any, vocab] float32: occurrences, plus SEEN if some count for the repetition penalty only
    biases: Tensor  # [any, vocab] float32
    drawn: Tensor  # [rows] int32: each row's latest token, which `sample` writes


class Draws(NamedTuple):
    words: Tensor  # [3, n] int32, so that one copy reads all

    @classmethod
    def blank(cls, count: int, device: torch.device) -> "Draws":
        return cls(torch.zeros((3, count), dtype=torch.int32, device=device))

    def split(self) -> tuple[Tensor, ...]:
        """Tokens (one of `outcomes` where none could be drawn), their log probs, and the log of what top-k kept."""
        return self.words[0], *self.words[1:].view(torch.float32)


SEEN = 0.5

# SplitMix64. The noise of a token is mix(mix(mix(seed) + GOLDEN * (position + 1)) + GOLDEN * (token + 1)).
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Weights(Protocol):
    """A tensor, or what reads runs of one's rows on demand, so that a large one need never be in memory twice."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations and the KV cache; the residual and the logits are always float32
    buckets: tuple[int, ...]  # the token counts to capture, and to pad steps to; with none, each count is captured

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """A contiguous tensor. On the host, a page of it takes memory only once it is written."""

    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """A buffer for activations, with the row stride that suits this back end."""

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of one head's keys and values in one block."""

    def pack(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        """Takes [outputs, inputs], gate rows before up rows. On the host, each matrix keeps its own dtype."""

    def pack_int8(
        self, weight: Weights, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Matrix:
        """The same, with the weights rounded by `int8.quantize`."""

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        """For a `LoraTable`: the update `up @ down`, from float32 [rank, inputs] and [outputs, rank]."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns a call that repeats the kernel calls of `launch` on whatever its tensors hold by then."""

    def call(self, function: Callable[[], object]) -> None:
        """Runs a host function, such as a collective, in its place among the kernels. A capture repeats it too."""

    def close(self) -> None:
        """Ends the captures."""

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        """Looks ids up in a table that has a row for each of those `held`. Any other id gives zeros."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, slots: Tensor | None = None) -> None:
        """With `slots`, each row's update from the matrix's bank is added before the activation."""

    def add_norm(
        self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
    ) -> None:
        """Adds each of updates [n, tokens, width] to the residual in turn; out = norm(residual), or a copy.

        With an `update_norm`, what is added is that norm of the updates' sum, and the first update may be overwritten.
        """

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        """The batch as `attend` takes it, for any attention that has heads like these."""

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        """Norms and rotates the queries and keys of qkv [tokens, q | k | v] in place, and stores keys and values."""

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        """Reads only the queries of qkv."""

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        """Leaves the cache and `out` as `write_kv` and then `attend` do. It may leave qkv as it was."""

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) blocks, in order, within a pool [layers, kv heads, blocks, *block shape]."""

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        """Draws the token at positions[i] from logits[i], with the settings of table row rows[i].

        Bias, temperature and penalties come first, and leave log probs in `logits`. Min-p, top-k and top-p follow;
        each keeps all that ties with its boundary token. The draw is Gumbel-max over stateless noise.
        """

    def log_softmax(self, logits: Tensor) -> None:
        """In place."""

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest of each row and their int32 columns: largest first, the lower column first in a tie."""
