"""Watches one forward pass, to learn what inputs its matrices take."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tokenloom.models.transformers_impl.weights import Weight


class Products:
    """What the products of a pass over `num_tokens` tokens have shown."""

    def __init__(self, num_tokens: int) -> None:
        self._num_tokens = num_tokens
        self.is_by_token: dict[Weight, bool] = {}  # whether a matrix's input always has one row for each token
        self.followers: dict[Weight, list[Weight]] = {}  # the matrices that take the same tensor right after one
        self._last_input = self._last_values = torch.empty(0)
        self._run: list[Weight] = []

    def note(self, weight: Weight, x: Tensor) -> None:
        is_by_token = [size for size in x.shape[:-1] if size > 1] == [self._num_tokens]
        self.is_by_token[weight] = is_by_token and self.is_by_token.get(weight, True)
        if x is self._last_input and x.equal(self._last_values):  # it may have been changed in place
            self._run.append(weight)
        else:
            self._last_input, self._last_values, self._run = x, x.clone(), []
            self.followers[weight] = self._run


@contextmanager
def watching_products(weights: list[Weight], num_tokens: int) -> Iterator[Products]:
    products = Products(num_tokens)
    for weight in weights:
        weight.on_product = products.note
    try:
        yield products
    finally:
        for weight in weights:
            weight.on_product = None
