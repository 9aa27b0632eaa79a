"""`Form`, one way to call a model, and the helpers that all forms use to read their inputs."""

from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.api.request import SamplingConfig
from tokenloom.serving.common.service import Service
from tokenloom.serving.kserve.inference import Inference
from tokenloom.serving.kserve.tensors import Array, Tensors, datatype_of
from tokenloom.text.greedy import apply_kserve_rule

MAX_ID_LENGTH = 1024  # every response repeats it
INTERCHANGEABLE = {"INT32", "UINT32"}  # upstream's configs differ among themselves on the sign
UNBUILT_PARAMETERS = {"request_type": "context_and_generation", "shared_memory_region": "", "classification": 0}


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
    """Describes one set of inputs that a model takes, its outputs, and the function that makes those from these."""

    inputs: list[Field]  # the first input tells a model's forms apart, and sets the number of rows
    outputs: list[Field]
    run: Callable[[Inference, Tensors], AsyncIterator[Reply]]
    unbuilt: Mapping[str, str] = field(default_factory=dict)  # upstream's other inputs, each with its feature

    def refusal_of(self, name: str) -> InvalidArgumentError:
        """Returns the error for an input that this form does not take."""
        if name in self.unbuilt:
            return UnsupportedError(f"input {name!r} is not supported, since Tokenloom has no {self.unbuilt[name]}")
        known = ", ".join(each.name for each in self.inputs)
        return InvalidArgumentError(f"input {name!r:.100} is unexpected; these are known: {known}")

    def check(self, given: Tensors) -> None:
        """Raises unless the tensors have this form's names and datatypes, and the same number of rows."""
        known = {field.name: field for field in self.inputs}
        if missing := [field.name for field in self.inputs if not field.optional and field.name not in given]:
            raise InvalidArgumentError(f"input {missing[0]!r} is missing")
        num_rows = len(given[self.inputs[0].name])
        for name, array in given.items():
            if name in self.unbuilt and _is_off(array):
                continue
            if name not in known:
                raise self.refusal_of(name)
            datatype = datatype_of(array)
            if datatype != known[name].datatype and {datatype, known[name].datatype} != INTERCHANGEABLE:
                raise InvalidArgumentError(f"input {name!r} is {datatype}, and must be {known[name].datatype}")
            if len(array) != num_rows or (known[name].dims == (1,) and array.size != num_rows):
                wanted = [num_rows, *known[name].dims]
                raise InvalidArgumentError(f"input {name!r} has the shape {list(array.shape)}, and must have {wanted}")


def _is_off(array: Array) -> bool:
    """Whether an input asks for nothing: it is empty, or is one 0, false or "" for each row."""
    return not array.size or (array.size == len(array) and not array.any())


def row_of(given: Tensors, row: int) -> dict[str, Any]:
    """Returns this row's value of each input that has one value for each row."""
    return {
        name: array[row].item() if array.ndim > 1 else array.item(row)
        for name, array in given.items()
        if array.size == len(array) > row
    }


def sampling_of(service: Service, values: dict[str, Any], config_fields: dict[str, str]) -> SamplingConfig:
    """Returns a row's sampling: the server's defaults, changed by the row's values.

    `config_fields` gives, by input, the field of SamplingConfig that it sets. An error names the input.
    """
    defaults = {name: value for name, value in service.settings.defaults.items() if name != "top_k" or value > 0}
    config = SamplingConfig(**defaults)
    inputs: dict[str, str] = {}  # by the field that each sets
    for name in filter(values.__contains__, config_fields):
        if name in ("seed", "min_tokens"):  # which win over their older spellings, as in the executor
            inputs[name] = name
        if (other := inputs.setdefault(config_fields[name], name)) != name and values[other] != values[name]:
            raise InvalidArgumentError(
                f"inputs {other!r} and {name!r} are the same option, and hold {values[other]} and {values[name]}"
            )
    for target, value in apply_kserve_rule({target: values[name] for target, name in inputs.items()}).items():
        try:
            setattr(config, target, value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"input {inputs[target]!r}: {error}") from None
    return config


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Raises if the parameters of a request or of a tensor would change the reply in a way that is not built."""
    for name, default in UNBUILT_PARAMETERS.items():
        if (value := parameters.get(name)) and value != default:
            raise UnsupportedError(f"The parameter {name}={value!r:.100} is not supported")


def check_id(request_id: str) -> None:
    if len(request_id) > MAX_ID_LENGTH:
        raise InvalidArgumentError(f"id has {len(request_id)} characters, and the limit is {MAX_ID_LENGTH}")
