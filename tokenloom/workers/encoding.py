"""Runs an encoder over whole sources, and leaves what the decoder will attend to in their blocks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.interface import Batch, Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.messages.step import Source
from tokenloom.models.cache import PagedCache
from tokenloom.models.residual import Combine
from tokenloom.models.stack import Stack
from tokenloom.workers.graph_runner import GraphRunner


class Encoding:
    def __init__(
        self,
        encoder: Stack,
        decoder: Stack,
        kernels: Kernels,
        combine: Combine,
        block_table: Tensor,
        caches: list[PagedCache],
    ) -> None:
        self._encoder, self._device, self._capacity = encoder, kernels.device, len(encoder.hidden)
        self._columns = kernels.zeros((4, self._capacity), torch.int32)

        def launch(size: int) -> None:
            tokens, positions, rows, lengths = self._columns[:, :size]
            batch = Batch(tokens, positions, rows, block_table, lengths)
            # An encoder layer's keys are spent once it has run, so all borrow the room of the decoder's first layer.
            encoder.forward(batch, caches[:1] * encoder.shard.spec.num_layers, combine)
            decoder.store_encoder_output(encoder, batch, caches)

        self._passes = GraphRunner(kernels, launch)

    def run(self, sources: list[Source]) -> dict[int, Tensor]:
        """Returns the encoder's output, [tokens, hidden size] in float32, for the requests that want it."""
        outputs = {}
        for group in self._groups(sources):
            columns = [(token, i, each.row, len(each.tokens)) for each in group for i, token in enumerate(each.tokens)]
            self._columns[:, : len(columns)].copy_(upload(columns, self._device, np.int32).T)
            self._passes.run(len(columns))
            parts = self._encoder.hidden[: len(columns)].split([len(each.tokens) for each in group])
            for source, part in zip(group, parts, strict=True):
                if source.wanted_by is not None:
                    outputs[source.wanted_by] = part.to(torch.float32, copy=True)
        return outputs

    def _groups(self, sources: list[Source]) -> Iterator[list[Source]]:
        group: list[Source] = []
        size = 0
        for source in sources:
            if (size := size + len(source.tokens)) > self._capacity:
                yield group
                group, size = [], len(source.tokens)
            group.append(source)
        if group:
            yield group
