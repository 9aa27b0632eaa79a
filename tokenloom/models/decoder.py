"""The one decoder that every family runs on."""

from collections.abc import Callable

from torch import Tensor

from tokenloom.kernels.interface import Attention, Batch, Kernels, LayerCache
from tokenloom.models.spec import DecoderSpec
from tokenloom.models.weights import DecoderWeights


class Decoder:
    """`forward` only calls kernels, on buffers made once, and never looks at a value: a back end can capture it."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: DecoderWeights,
        kernels: Kernels,
        max_num_tokens: int,
        max_seq_len: int,
        window_of: Callable[[int], int | None],
    ) -> None:
        self.spec, self._weights, self._kernels = spec, weights, kernels
        rope = spec.rope.table(max_seq_len) if spec.rope else None
        self._attentions = [
            Attention(spec.num_heads, spec.num_kv_heads, spec.head_size, scale, window_of(layer), rope=rope)
            for layer, scale in enumerate(spec.attention_scales)
        ]
        queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        widths = spec.hidden_size, spec.hidden_size, spec.hidden_size, queries + 2 * keys, queries, spec.mlp_size
        self._buffers = [kernels.activations(max_num_tokens, width) for width in widths]

    @property
    def hidden(self) -> Tensor:
        """Where `forward` leaves its result, [max tokens, hidden size]."""
        return self._buffers[0]

    def forward(self, batch: Batch, caches: list[LayerCache]) -> None:
        kernels, weights = self._kernels, self._weights
        normed, residual, update, qkv, attended, inner = (buffer[: len(batch.tokens)] for buffer in self._buffers)

        kernels.embed(batch.tokens, weights.embedding, residual)
        pending = None  # what the next norm adds to the residual first
        if weights.positions:
            kernels.embed(batch.positions, weights.positions, update)
            pending = update

        for layer, attention, cache in zip(weights.layers, self._attentions, caches, strict=True):
            kernels.add_norm(pending, residual, layer.attention_norm, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.write_kv(qkv, batch, attention, cache)
            kernels.attend(qkv, batch, attention, cache, attended)
            kernels.linear(attended, layer.attention_out, update)

            kernels.add_norm(update, residual, layer.mlp_norm, normed)
            kernels.linear(normed, layer.mlp_in, inner)
            kernels.linear(inner, layer.mlp_out, update)
            pending = update

        kernels.add_norm(pending, residual, weights.final_norm, normed)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self._kernels.linear(hidden, self._weights.head, out)
