"""Checks an embedding bias, and keeps only the entries that are not zero."""

import math
import operator
from array import array
from collections.abc import Mapping
from typing import Any

from tokenloom.api.errors import RequestError
from tokenloom.api.validation import describe_bad_token_id
from tokenloom.messages.decoding import Bias


def sparse_bias(given: Any, vocab_size: int) -> Bias | None:
    """Returns the bias of a vector over the vocabulary, or of a mapping from token ids. It is None if all are zero."""
    if given is None:
        return None
    try:
        tokens, values = (_of_mapping if isinstance(given, Mapping) else _of_vector)(given, vocab_size)
    except (TypeError, OverflowError) as error:
        raise RequestError(f"embedding_bias must be a vector of numbers, or a dict of them by id: {error}") from None
    if not sum(values) < math.inf:  # one quick pass finds both NaN and +inf
        token, value = next(pair for pair in zip(tokens, values, strict=True) if not pair[1] < math.inf)
        raise RequestError(f"embedding_bias[{token}]={value}: expected a finite number or -inf")
    return Bias(tokens.tobytes(), values.tobytes()) if tokens else None


def _of_mapping(given: Mapping[Any, Any], vocab_size: int) -> tuple["array[int]", "array[float]"]:
    ids = list(map(operator.index, given))
    if fault := describe_bad_token_id(ids, vocab_size):
        raise RequestError(f"embedding_bias {fault}")
    return array("i", ids), array("f", list(given.values()))


def _of_vector(given: Any, vocab_size: int) -> tuple["array[int]", "array[float]"]:
    import numpy as np

    if hasattr(given, "detach"):
        given = given.detach().cpu().float().numpy()
    is_numeric = isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
    with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is refused as that
        values = np.asarray(given if is_numeric else array("f", list(given)), np.float32)
    if len(values) != vocab_size:
        raise RequestError(
            f"embedding bias shape is not as expected: embedding_bias is [{len(values)}], not [{vocab_size}]"
        )
    tokens = np.flatnonzero(values)
    return array("i", tokens.astype(np.int32).tobytes()), array("f", values[tokens].tobytes())
