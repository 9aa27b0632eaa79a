"""`Form`, one way to call a model, and the helpers that all forms use to read their inputs."""

from collections.abc import AsyncIterator, Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.api.request import SamplingConfig
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.tensors import Tensors, datatype_of
from tokenloom.text.greedy import apply_kserve_rule

METRICS_LABEL = "triton"  # this protocol's name in `/metrics`, after Triton Inference Server
MAX_WORDS, MAX_WORDS_SIZE = 1024, 8192  # in one row's word list, since every step tries all its words
MAX_CALL_WORDS = 2**14  # in all rows of one input
MAX_CALL_WORDS_SIZE = 2**18  # in all rows of one input, as characters or tokens
MAX_ID_LENGTH = 1024  # every response repeats it


class Field(NamedTuple):
    """Describes one input or output tensor."""

    name: str
    datatype: str
    dims: tuple[int, ...] = (1,)  # the shape without the batch dimension; -1 is any size
    optional: bool = False


def fields(datatype: str, names: str, dims: tuple[int, ...] = (1,), optional: bool = False) -> list[Field]:
    """Returns a field for each of the names, which are separated by spaces."""
    return [Field(name, datatype, dims, optional) for name in names.split()]


class Reply(NamedTuple):
    """Holds the output tensors of one response."""

    outputs: Tensors
    is_final: bool = True


@dataclass(frozen=True)
class Form:
    """Describes one set of inputs that a model takes, its outputs, and the function that makes those from these.

    `run` is told whether the call is decoupled, which is Triton's word for a call that may get many replies.
    """

    inputs: list[Field]  # the first input tells a model's forms apart, and sets the number of rows
    outputs: list[Field]
    run: Callable[[Service, Tensors, bool], AsyncIterator[Reply]]  # a call that is not decoupled gets one reply

    def check(self, given: Tensors) -> None:
        """Raises unless the tensors have this form's names and datatypes, and the same number of rows."""
        known = {field.name: field for field in self.inputs}
        if missing := [field.name for field in self.inputs if not field.optional and field.name not in given]:
            raise InvalidArgumentError(f"input {missing[0]!r} is missing")
        num_rows = len(given[self.inputs[0].name])
        for name, array in given.items():
            if name not in known:
                raise InvalidArgumentError(f"input {name!r:.100} is unexpected; these are known: {', '.join(known)}")
            # Upstream's configs differ among themselves on the sign of their 32-bit integers.
            if (datatype := datatype_of(array)).replace("UINT32", "INT32") != known[name].datatype.replace(
                "UINT32", "INT32"
            ):
                raise InvalidArgumentError(f"input {name!r} is {datatype}, and must be {known[name].datatype}")
            if len(array) != num_rows or (known[name].dims == (1,) and array.size != num_rows):
                wanted = [num_rows, *known[name].dims]
                raise InvalidArgumentError(f"input {name!r} has the shape {list(array.shape)}, and must have {wanted}")


def row_of(given: Tensors, row: int) -> dict[str, Any]:
    """Returns this row's value of each input that has one value for each row."""
    return {
        name: array[row].item() if array.ndim > 1 else array.item(row)
        for name, array in given.items()
        if array.size == len(array)
    }


def sampling_of(service: Service, values: dict[str, Any], config_fields: dict[str, str]) -> SamplingConfig:
    """Returns a row's sampling: the server's defaults, changed by the row's values.

    `config_fields` gives, by input, the field of SamplingConfig that it sets. An error names the input.
    """
    defaults = {name: value for name, value in service.settings.defaults.items() if name != "top_k" or value > 0}
    config = SamplingConfig(**defaults)
    inputs = {field: name for name, field in config_fields.items() if name in values}
    for field, value in apply_kserve_rule({field: values[name] for field, name in inputs.items()}).items():
        try:
            setattr(config, field, value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {inputs[field]!r}: {error}") from None
    return config


def check_words(name: str, rows: Sequence[Sequence[Sized]]) -> None:
    """Raises if an input's list of words for each row, as texts or as token ids, is over the limits."""
    sizes = [(len(words), sum(map(len, words))) for words in rows]
    total = sum(count for count, _ in sizes), sum(size for _, size in sizes)
    for where, (count, size), max_count, max_size in [
        *(("a row", each, MAX_WORDS, MAX_WORDS_SIZE) for each in sizes),
        ("its rows together", total, MAX_CALL_WORDS, MAX_CALL_WORDS_SIZE),
    ]:
        if count > max_count or size > max_size:
            raise InvalidArgumentError(
                f"input {name!r} has {count} words in {where}, {size} long in all; "
                f"the limits are {max_count} and {max_size}"
            )


def check_id(request_id: str) -> None:
    if len(request_id) > MAX_ID_LENGTH:
        raise InvalidArgumentError(f"id has {len(request_id)} characters, and the limit is {MAX_ID_LENGTH}")
