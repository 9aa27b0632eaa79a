"""The kernel interface: everything that a model and the sampler may ask of a back end.

Kernels write into buffers that the caller owns, and read the batch from tensors. So a back end can record a forward
pass once and replay it. Activations are [tokens, width], with contiguous rows and any row stride.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tokenloom.kernels.formats import Scaling, StoredMatrix, WeightFormat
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


class GateClamp(NamedTuple):
    """gpt-oss's gate: `(up + 1) * gate * sigmoid(slope * gate)`, with gate at most `limit`, and up within ±`limit`."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Matrix:
    """A linear layer, packed in its back end's own layout. A gated one computes `activation(gate) * up`."""

    format: WeightFormat  # by which the back end finds its kernel
    shape: tuple[int, ...]  # (outputs, inputs) before packing, with both the gate's rows and the up rows
    weights: Tensor
    bias: Tensor | None
    activation: Activation
    gated: bool
    soft_cap: float = 0.0  # if set, each output y becomes cap * tanh(y / cap)
    scales: Tensor | None = None  # if the format has them
    lora_table: LoraTable | None = None
    gate_clamp: GateClamp | None = None  # of a gated matrix that has no activation
    scaling: Scaling | None = None  # how its kernels read `scales`, if its format has more than one way
    parts: tuple["Matrix", ...] = ()  # see `stacked`

    @classmethod
    def stacked(cls, parts: Sequence["Matrix"]) -> "Matrix":
        """Makes one layer of ungated matrices that differ in format, with each one's outputs after the last's.

        A GGUF file has such queries and values. Only `Kernels.linear` takes the result.
        """
        assert len(parts) == 1 or not any(part.gated or part.parts for part in parts)
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        return replace(parts[0], shape=shape, parts=tuple(parts)) if len(parts) > 1 else parts[0]

    def runs(self) -> Iterator[tuple["Matrix", slice]]:
        """Yields the matrices of one format each that make this one up, with their columns of its outputs."""
        if not self.parts:
            yield self, slice(None)
        start = 0
        for part in self.parts:
            yield replace(part, soft_cap=self.soft_cap, lora_table=self.lora_table), slice(start, start + part.shape[0])
            start += part.shape[0]


@dataclass(frozen=True)
class MatrixSet:
    """Matrices of one format, shape and options that one kernel chooses among: one for each expert, or each head."""

    members: list[Matrix]
    joined: Any = None  # whatever the back end's kernels find the members by


@dataclass(frozen=True)
class Router:
    """The rule by which a token chooses its experts and weighs them. Of equals, the lower number is chosen.

    An expert's score is the softmax of the logits, or the sigmoid of its own.
    """

    top_k: int
    held: range  # the experts that this rank has
    uses_sigmoid: bool = False
    normalizes: bool = True  # the chosen scores are divided by their sum
    factors: Tensor | None = None  # [experts]: these then multiply them
    choice_bias: Tensor | None = None  # [experts]: added to sigmoid scores for the choice, but not for the weights
    num_groups: int = 1  # of adjacent experts. A group ranks by the sum of its best two
    top_groups: int = 1  # only the experts of this many groups can be chosen


NO_EXPERT = -1  # in place of an expert that another rank has, and of all those of a token that only pads a batch


class Routing(NamedTuple):
    """Each token's experts, in the order of their numbers. Both tensors are contiguous."""

    experts: Tensor  # [tokens, top k] int32: counted from the start of `Router.held`, or NO_EXPERT
    weights: Tensor  # [tokens, top k] float32


@dataclass(frozen=True)
class Norm:
    """The parameters of a LayerNorm or an RMSNorm."""

    weight: Tensor  # [width] float32
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm subtracts the mean; RMSNorm does not
    replaces_residual: bool = False  # the normed value becomes the residual, as in a post-norm model


@dataclass(frozen=True)
class Attention:
    """The shape and options of one attention layer. A score is first scaled, then capped, then biased.

    In latent attention, all heads share one KV head, whose value is a latent of its own size. Each head has a second
    query, whose product with the latent is part of the score. These follow the value in qkv.
    """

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
    norms_values: bool = False  # each value gets an RMSNorm too, without gains
    sinks: Tensor | None = None  # [heads]: one more score, which joins the softmax and has no value
    is_read_only: bool = False  # another layer writes its cache, and qkv has only the queries
    latent_size: int = 0

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel with itself. Its state is the inputs [taps - 1, width], oldest first."""

    weights: Tensor  # [taps, width] float32: the last multiplies the token's own input
    bias: Tensor | None
    activation: Activation


UNIT_EPS = 1e-6  # joins the sum of squares by which DeltaNet makes a unit vector


@dataclass(frozen=True)
class Recurrence:
    """The rule of a recurrent layer. Its state has a matrix S [value size, key size] for each head.

    A token has a query q and a key k for each key head, and for each head a value v and a step, the softplus of a
    logit plus `step_bias`. It multiplies S by exp(-rate * step), adds an outer product with k, and gives S q.

    Mamba-2 adds step * v. DeltaNet adds strength * (v - S k), with the sigmoid of a second logit as the strength. It
    makes unit vectors of k and q, and divides q by the root of its size.
    """

    num_heads: int
    num_key_heads: int  # each serves an equal run of the heads
    key_size: int
    value_size: int
    is_delta: bool
    min_step: float
    max_step: float
    rates: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    skip: Tensor | None  # [heads]: this multiple of v is added to the result


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm of each group of adjacent features, and a product with the SiLU of a gate."""

    weight: Tensor  # [width] float32
    group_size: int
    eps: float
    gates_first: bool  # the product is normed, and not the norm multiplied


class Sequences(NamedTuple):
    """How a batch takes recurrent states through its tokens, as int32 tensors.

    A state may be both the source and a target of one sequence. No other sequence touches a target.
    """

    firsts: Tensor  # [sequences]: the index of each one's first token
    counts: Tensor  # [sequences]: of its tokens; 0 where it only pads
    sources: Tensor  # [sequences]: the state before its first token, or NO_STATE for zeros
    targets: Tensor  # [tokens]: where to keep the state after each token, or NO_STATE


PADDING = -1  # the position of a token that only pads a batch: it writes no cache, and its results are garbage


class Batch(NamedTuple):
    """The tokens of one step, as int32 tensors. The tokens of one sequence are adjacent and in order."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: each token's row of the block table
    block_table: Tensor  # [rows, blocks]
    lengths: Tensor | None = None  # [tokens]: if given, a token sees this many positions, not those up to its own
    rope_positions: Tensor | None = None  # [tokens]: each token's row of the RoPE table, if that is not its position
    lora_slots: Tensor | None = None  # [tokens]: the slot of each token's LoRA adapter, or NO_SLOT
    is_decoding: bool = False  # no sequence has more than one token
    plan: Any = None  # whatever the back end's `plan` method has prepared for attention
    sequences: Sequences | None = None  # in a model with recurrent layers
    position_rows: Tensor | None = None  # [tokens]: as `rope_positions`, for a table of learned positions


class LayerCache(NamedTuple):
    """One layer's view of the paged KV cache. `Kernels.kv_block_shapes` gives the shapes of its blocks.

    A block is contiguous. The strides between blocks and between heads are any multiples of its size.
    """

    keys: Tensor  # [kv heads, blocks, *key block shape]
    values: Tensor  # [kv heads, blocks, *value block shape]
    tokens_per_block: int


class SamplingRow(NamedTuple):
    """One row's sampling settings, as stored in `SamplingTable.settings`. The defaults change nothing."""

    temperature: float = 1.0
    top_k: float = 0  # 0 keeps all; 1 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    counts_row: float = 0  # its row of `SamplingTable.counts`; 0 for none
    bias_row: float = 0  # its row of `SamplingTable.biases`; 0 for none


class SamplingTable(NamedTuple):
    """The sampling state of all sequences, each in the row that it keeps while it runs.

    Few sequences have penalties or a bias. So `counts` and `biases` have rows only for those, and their settings say
    which.
    """

    settings: Tensor  # [rows, len(SamplingRow)] float32
    seeds: Tensor  # [rows] int64, holding the bits of a uint64
    counts: Tensor  # [any, vocab] float32: occurrences, plus SEEN if some count for the repetition penalty only
    biases: Tensor  # [any, vocab] float32
    drawn: Tensor  # [rows] int32: each row's latest token, which `sample` writes


class Draws(NamedTuple):
    """The results of `Kernels.sample` for n rows."""

    words: Tensor  # [3, n] int32, so that one copy reads all

    @classmethod
    def blank(cls, count: int, device: torch.device) -> "Draws":
        return cls(torch.zeros((3, count), dtype=torch.int32, device=device))

    def split(self) -> tuple[Tensor, ...]:
        """Returns the tokens, their log probs, and the log of the probability mass that top-k kept.

        Where no token could be drawn, the token is `ALL_BANNED` or `NOT_A_NUMBER` from `messages.sentinels`.
        """
        return self.words[0], *self.words[1:].view(torch.float32)


SEEN = 0.5  # added to a count, it triggers the repetition penalty but not the presence or frequency penalty

# SplitMix64. The noise of a token is mix(mix(mix(seed) + GOLDEN * (position + 1)) + GOLDEN * (token + 1)).
GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Kernels(Protocol):
    """A back end. There are three: `reference` (plain torch), `cpu` (Numba) and `cuda` (Triton and cuBLAS)."""

    device: torch.device
    dtype: torch.dtype  # of activations; the residual and the logits are always float32
    kv_dtype: torch.dtype  # of the KV cache: that of the activations, or e4m3 without scales, which saturates
    buckets: tuple[int, ...]  # the token counts to capture, and to pad steps to; with none, each count is captured

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a contiguous tensor of zeros. On the host, a page takes memory only once it is written."""

    def activations(self, num_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates a buffer for activations, with the row stride that suits this back end."""

    def kv_block_shapes(self, head_size: int, tokens_per_block: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the shapes of one head's keys and of its values in one block."""

    def pack(
        self,
        stored: StoredMatrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        gated: bool = False,
    ) -> Matrix:
        """Copies a matrix [outputs, inputs] into this back end's layout. Gate rows come before up rows.

        It raises `ModelError` for a format or a group size that the back end lacks.
        """

    def make_set(self, members: list[Matrix]) -> MatrixSet:
        """Makes a set of packed matrices. It may move their weights, so only the set's own members stay valid."""

    def pack_lora(self, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        """Packs `up @ down` for a `LoraTable`, from float32 [LoRA rank, inputs] and [outputs, LoRA rank]."""

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Returns a call that repeats the kernel calls of `launch` on whatever its tensors hold by then."""

    def call(self, function: Callable[[], object]) -> None:
        """Runs a host function, such as a collective, in its place among the kernels. A capture repeats it too."""

    def close(self) -> None:
        """Frees what the captures hold. They cannot be replayed afterwards."""

    def embed(self, ids: Tensor, table: Matrix, held: range, out: Tensor, scale: float = 1.0) -> None:
        """Looks ids up in a table that has one row for each id in `held`. Any other id gives zeros."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, lora_slots: Tensor | None = None) -> None:
        """Computes a linear layer, with its bias, activation, gate and soft cap.

        With `lora_slots` [tokens], each token's LoRA update is added before the activation.
        """

    def linear_by_head(self, x: Tensor, matrices: MatrixSet, out: Tensor, lora_slots: Tensor | None = None) -> None:
        """Does `linear` for each head, with its own matrix. The heads are equal runs of the columns of x and `out`."""

    def route(self, logits: Tensor, router: Router, positions: Tensor) -> Routing:
        """Chooses each token's experts from its float32 logits. The result is valid until the next call."""

    def mix_experts(self, x: Tensor, routing: Routing, up: MatrixSet, down: MatrixSet, out: Tensor, adds: bool) -> None:
        """Writes the weighted sum of `down(up(x))` over each token's experts to `out`, or with `adds` adds it.

        Tokens are grouped by expert, so only the chosen experts are read. A token's are summed in their order.
        """

    def scale(self, x: Tensor, factors: Tensor) -> None:
        """Multiplies x in place by factors [tokens or 1, width or 1]."""

    def add_norm(
        self, updates: Tensor | None, residual: Tensor, norm: Norm | None, out: Tensor, update_norm: Norm | None = None
    ) -> None:
        """Adds each of `updates` [n, tokens, width] to the residual in turn, and writes its norm to `out`.

        Without a `norm`, `out` gets a copy of the residual. With an `update_norm`, the updates are summed and normed
        before they are added, and the first update may be overwritten.
        """

    def plan(self, batch: Batch, attention: Attention) -> Batch:
        """Prepares a batch for `attend`. All layers with the same head counts and head size can share the result."""

    def write_kv(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache) -> None:
        """Norms and rotates the queries and keys of qkv [tokens, q | k | v] in place, and stores keys and values."""

    def attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        """Writes the attention of the queries in `qkv` over the cache to `out`. It ignores qkv's keys and values."""

    def write_and_attend(self, qkv: Tensor, batch: Batch, attention: Attention, cache: LayerCache, out: Tensor) -> None:
        """Does `write_kv` and then `attend`, perhaps in one kernel. It need not write the rotated heads to `qkv`."""

    def convolve(self, x: Tensor, batch: Batch, convolution: Convolution, states: Tensor, out: Tensor) -> None:
        """Convolves each sequence's tokens with those before them. `states` [states, size] are float32."""

    def recur(
        self, qkv: Tensor, gates: Tensor, batch: Batch, recurrence: Recurrence, states: Tensor, out: Tensor
    ) -> None:
        """Takes each sequence's state through its tokens, and writes their results [tokens, heads * value size].

        `qkv` is [tokens, q | k | v], and `gates` has the logits of the heads' steps, and then of any strengths.
        """

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
        """Norms and gates x in place."""

    def copy_blocks(self, pool: Tensor, copies: list[tuple[int, int]]) -> None:
        """Copies (source, target) blocks, in order, within a pool [layers, kv heads, blocks, *block shape]."""

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, table: SamplingTable) -> Draws:
        """Draws the token at positions[i] from logits[i], with the settings of table row rows[i].

        Bias, temperature and penalties come first, and leave log probs in `logits`. Min-p, top-k and top-p follow;
        each keeps all that ties with its boundary token. The draw is Gumbel-max over stateless noise.
        """

    def log_softmax(self, logits: Tensor) -> None:
        """Replaces each row of logits with its log probs."""

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Returns each row's k largest values, largest first, and their int32 columns. The lower column wins a tie."""


def block_shapes(
    kernels: Kernels, head_size: int, value_size: int, tokens_per_block: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns `Kernels.kv_block_shapes` for a head whose values may have another size than its keys."""
    (key_shape, _), (_, value_shape) = (kernels.kv_block_shapes(x, tokens_per_block) for x in (head_size, value_size))
    return key_shape, value_shape
