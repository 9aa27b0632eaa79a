"""Runs an encoder over whole inputs, and leaves in their blocks the keys and values that the decoder attends to."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.step import EncoderInput
from tokenloom.models.cache import Cache, PagedCache
from tokenloom.models.residual import Combine
from tokenloom.models.stack import Decoder, Stack
from tokenloom.workers.graph_runner import GraphRunner


class Encoding:
    """Runs the encoder's pass, which comes before the decoder's in a step that brings new encoder inputs."""

    def __init__(
        self,
        encoder: Stack,
        decoder: Decoder,
        kernels: Kernels,
        combine: Combine,
        caches: list[Cache],
    ) -> None:
        assert isinstance(decoder, Stack)  # only a native model has an encoder
        self._encoder, self._device, self._capacity = encoder, kernels.device, len(encoder.hidden)
        self._columns = kernels.zeros((4, self._capacity), torch.int32)
        # An encoder layer's keys are spent once it has run, so all borrow the room of the first cross-attention.
        specs = decoder.shard.kv_specs
        borrowed = next(cache for spec, cache in zip(specs, caches, strict=True) if spec.holds_encoder_input)
        assert isinstance(borrowed, PagedCache)

        def launch(size: int) -> None:
            tokens, positions, rows, lengths = self._columns[:, :size]
            batch = Batch(tokens, positions, rows, borrowed.block_table, lengths)
            encoder.forward(batch, [borrowed] * len(encoder.shard.cache_specs), combine)
            decoder.store_encoder_output(encoder, batch, caches)

        self._passes = GraphRunner(kernels, launch)

    def close(self) -> None:
        self._passes.close()

    def run(self, inputs: list[EncoderInput]) -> dict[int, Tensor]:
        """Returns the encoder's output, [tokens, hidden size] in float32, for the requests that want it."""
        outputs = {}
        for batch in self._batches(inputs):
            columns = [(token, i, each.row, len(each.tokens)) for each in batch for i, token in enumerate(each.tokens)]
            self._columns[:, : len(columns)].copy_(upload(columns, self._device, np.int32).T)
            self._passes.run(len(columns))
            encoded = self._encoder.hidden[: len(columns)].split([len(each.tokens) for each in batch])
            for each, output in zip(batch, encoded, strict=True):
                if each.wanted_by is not None:
                    outputs[each.wanted_by] = output.to(torch.float32, copy=True)
        return outputs

    def _batches(self, inputs: list[EncoderInput]) -> Iterator[list[EncoderInput]]:
        """Yields the inputs in order, as many at a time as the encoder's buffers hold."""
        batch: list[EncoderInput] = []
        size = 0
        for each in inputs:
            if (size := size + len(each.tokens)) > self._capacity:
                yield batch
                batch, size = [], len(each.tokens)
            batch.append(each)
        if batch:
            yield batch
