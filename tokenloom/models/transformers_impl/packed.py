"""Runs the products and lookups of transformers' modules on a back end's kernels, one call at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.interface import Activation, Kernels, Matrix

MAX_REPLAYED_ROWS = 512  # as many as a step on the CPU has by default. A buffer takes memory only where it is written
NUM_KEPT = 8192  # captures


def replays_cheaply(kernels: Kernels) -> bool:
    """Whether a capture of one or two calls pays. A back end that has buckets captures graphs, for whole passes."""
    return not kernels.buckets and kernels.dtype == torch.float32


class Capture(NamedTuple):
    """Some products that start from one input, on fixed buffers."""

    x: Tensor
    replay: Callable[[], None]
    results: list[Tensor]

    def run(self, x: Tensor) -> list[Tensor]:
        self.x.copy_(x)
        self.replay()
        return [result.clone(memory_format=torch.contiguous_format) for result in self.results]


class GatedMlp(NamedTuple):
    names: tuple[str, ...]  # of its gate, up and down matrices
    activation: Activation


class Packed:
    """Holds a model's matrices in a back end's layout. Its inputs and results are float32."""

    def __init__(self, kernels: Kernels, head: str | None, followers: dict[str, list[str]]) -> None:
        """`head` gives the logits. A matrix's `followers` take the same input next, as the keys' takes the queries'."""
        self.kernels, self._head, self._followers = kernels, head, followers
        self.matrices: dict[str, Matrix] = {}
        self.lora_slots: Tensor | None = None  # of the pass that is running
        self._can_replay = replays_cheaply(kernels)
        self._capture_of, self._buffer_of = lru_cache(NUM_KEPT)(self._capture), cache(self._buffer)
        self._mlp_capture_of = lru_cache(NUM_KEPT)(self._capture_mlp)
        self._last_input: Tensor | None = None
        self._ahead: dict[str, Tensor] = {}  # its products with followers that have not been asked for yet

    def multiply(self, name: str, x: Tensor) -> Tensor:
        if x is self._last_input and name in self._ahead:
            return self._ahead.pop(name)
        if name == self._head or not self._can_capture(x):
            return self._multiply_alone(name, x)
        product, *others = self._capture_of(name, x.shape).run(x)
        self._last_input, self._ahead = x, dict(zip(self._followers.get(name, ()), others, strict=True))
        return product

    def run_mlp(self, mlp: GatedMlp, x: Tensor) -> Tensor | None:
        """Runs a whole MLP as one capture, or returns None if its products must be called one by one."""
        return self._mlp_capture_of(mlp, x.shape).run(x)[0] if self._can_capture(x) else None

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        kernels, table = self.kernels, self.matrices[name]
        out = ids.new_empty((ids.numel(), table.shape[1]), dtype=kernels.dtype)
        kernels.embed(ids.flatten().int().contiguous(), table, range(table.shape[0]), out)
        return out.view(*ids.shape, table.shape[1]).float()

    def _can_capture(self, x: Tensor) -> bool:
        return self._can_replay and self.lora_slots is None and 0 < x.numel() <= MAX_REPLAYED_ROWS * x.shape[-1]

    def _multiply_alone(self, name: str, x: Tensor) -> Tensor:
        kernels, matrix = self.kernels, self.matrices[name]
        rows = x.reshape(-1, x.shape[-1]).to(kernels.dtype).contiguous()
        out = rows.new_empty((len(rows), matrix.shape[0]), dtype=torch.float32 if name == self._head else None)
        lora_slots = self.lora_slots if matrix.lora_table else None
        # The kernels trust these shapes.
        assert rows.shape[1] == matrix.shape[1] and (lora_slots is None or len(lora_slots) == len(rows))
        if len(rows):
            kernels.linear(rows, matrix, out, lora_slots)
        return out.view(*x.shape[:-1], matrix.shape[0]).float()

    def _capture(self, name: str, shape: torch.Size) -> Capture:
        """Captures a matrix's product and those of its followers, for an input of this shape."""
        matrices, count = [self.matrices[each] for each in (name, *self._followers.get(name, ()))], shape[:-1].numel()
        assert all(matrix.shape[1] == shape[-1] for matrix in matrices)
        x = self._buffer_of(0, shape[-1])[:count]
        outs = [self._buffer_of(i, matrix.shape[0])[:count] for i, matrix in enumerate(matrices, 1)]

        def launch() -> None:
            for matrix, out in zip(matrices, outs, strict=True):
                self.kernels.linear(x, matrix, out)

        return Capture(x.view(shape), self.kernels.capture(launch), [out.view(*shape[:-1], -1) for out in outs])

    def _capture_mlp(self, mlp: GatedMlp, shape: torch.Size) -> Capture:
        kernels, (gate, up, down) = self.kernels, (self.matrices[name] for name in mlp.names)
        assert gate.shape[1] == shape[-1]
        widths = shape[-1], gate.shape[0], up.shape[0], down.shape[0]
        x, inner, factors, out = (self._buffer_of(i, width)[: shape[:-1].numel()] for i, width in enumerate(widths))

        def launch() -> None:
            kernels.linear(x, replace(gate, activation=mlp.activation), inner)
            kernels.linear(x, up, factors)
            kernels.scale(inner, factors)
            kernels.linear(inner, down, out)

        return Capture(x.view(shape), kernels.capture(launch), [out.view(*shape[:-1], -1)])

    def _buffer(self, number: int, width: int) -> Tensor:
        return self.kernels.activations(MAX_REPLAYED_ROWS, width)
