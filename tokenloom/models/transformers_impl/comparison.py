"""Compares a few short sequences, packed and chunked as steps run them, with transformers' own pass over each."""

import random
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from tokenloom.kernels.interface import Batch, Kernels, LayerCache, block_shapes
from tokenloom.models.cache import PagedCache
from tokenloom.models.transformers_impl.attention import AttentionCall, AttentionLayers, PagedAttention
from tokenloom.models.transformers_impl.network import Network
from tokenloom.models.transformers_impl.probe import Findings
from tokenloom.models.transformers_impl.refusal import Refusal

# Of each sequence: its tokens in each step. The last step only decodes.
CHUNKS = (11, 1, 7, 1), (3, 15, 1, 1), (1, 9, 9, 1), (17, 1, 1, 1)
LIMIT = 1e-3  # in log probs
# Some trained models magnify rounding beyond that in unlikely tokens: Pythia-70M to 5e-3.
NOISE_FACTOR, MAX_NOISY_ERROR = 4, 0.05


class Comparison:
    """Holds random sequences, and the log probs that transformers' own attention and torch's products give them."""

    def __init__(self, network: Network, findings: Findings, max_seq_len: int, tokens_per_block: int) -> None:
        self._network, self._calls, self._tokens_per_block = network, findings.calls, tokens_per_block
        rng, length = random.Random(1), min(sum(CHUNKS[0]), max_seq_len)
        self._tokens = torch.tensor([rng.choices(range(findings.vocab_size), k=length) for _ in CHUNKS])
        self._expected = network.own_logits(self._tokens).log_softmax(-1)

    def require_same(self, kernels: Kernels) -> None:
        """Raises Refusal unless the model gives the same log probs with these kernels, which compute in float32."""
        error = self._error_of(self._log_probs(kernels))
        if not (error <= LIMIT or error <= min(NOISE_FACTOR * self._noise(kernels.device), MAX_NOISY_ERROR)):
            raise Refusal(f"in chunks its log probs differ from transformers' own by {error:.2g}")

    def require_numbers(self, kernels: Kernels) -> None:
        """Raises Refusal if the model gives NaN with these kernels, which may round to any type."""
        if self._log_probs(kernels).isnan().any():
            raise Refusal(f"its logits are NaN in {str(kernels.dtype).removeprefix('torch.')}")

    def _error_of(self, found: Tensor) -> float:
        """Returns an error that most sequences reach, or NaN if any has one.

        A fault shows in all of them. A near tie between experts, which rounding decides, shows only in its own.
        """
        errors = (found - self._expected).masked_fill(found == self._expected, 0).abs().amax((1, 2))
        return float(errors.quantile(0.5, interpolation="lower"))

    def _noise(self, device: torch.device) -> float:
        """Returns how far transformers' own log probs move when the last bits of the embeddings change."""

        def nudge(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
            signs = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0)).sign().to(device)
            return embedded * (1 + torch.finfo(torch.float32).eps * signs)

        with self._network.model.get_input_embeddings().register_forward_hook(nudge):
            return self._error_of(self._network.own_logits(self._tokens.to(device)).log_softmax(-1).cpu())

    def _log_probs(self, kernels: Kernels) -> Tensor:
        """Runs the sequences in chunks. They take turns at being first in the row."""
        (count, length), device = self._tokens.shape, kernels.device
        num_blocks = count * -(-length // self._tokens_per_block)
        table = torch.arange(num_blocks, dtype=torch.int32, device=device).view(count, -1)
        caches = [PagedCache(self._empty_cache(kernels, call, num_blocks), table) for call in self._calls]
        layers, found = AttentionLayers(kernels, self._calls, self._tokens.numel()), torch.empty_like(self._expected)
        spans = [list(pairwise(accumulate(chunks, initial=0))) for chunks in CHUNKS]
        for step in range(len(CHUNKS[0])):
            order = [(step + i) % count for i in range(count)]
            if not (places := [(row, at) for row in order for at in range(*spans[row][step]) if at < length]):
                break
            rows, positions = map(torch.tensor, zip(*places, strict=True))
            upload = partial(Tensor.to, device=device, dtype=torch.int32)
            batch = Batch(upload(self._tokens[rows, positions]), upload(positions), upload(rows), table)
            batch = batch._replace(is_decoding=len(places) == len(rows.unique()))
            with (attention := PagedAttention(layers, batch, caches)).one_pass():
                hidden = self._network.hidden(batch.tokens, batch.positions, attention)
            found[rows, positions] = self._network.logits(hidden).log_softmax(-1).cpu()
        return found

    def _empty_cache(self, kernels: Kernels, call: AttentionCall, num_blocks: int) -> LayerCache:
        shapes = block_shapes(kernels, call.head_size, call.head_size, self._tokens_per_block)
        keys, values = (kernels.zeros((call.num_kv_heads, num_blocks, *shape), kernels.dtype) for shape in shapes)
        return LayerCache(keys, values, self._tokens_per_block)
