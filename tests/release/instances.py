"""Makes an instance of a public class in which no field has its default, for `record_samples.py` to store."""

import enum
import itertools
from datetime import timedelta

import msgspec
from msgspec import inspect as types

import tokenloom as tl
from tokenloom.bindings.upstream.llm import LoRARequest
from tokenloom.text.chat.parts import Part, ToolCall

GUIDES = {"guided_json", "guided_regex", "guided_grammar", "guided_choice"}
# Values for the fields that a rule ties to others, or whose annotation does not say what they hold.
# A class has several entries where some of its fields exclude each other.
CHOSEN = {
    "LogitsPostProcessorConfig": [{"processor_map": {"named": print}, "processor_batched": max}],
    "LoraConfig": [{"path": None}, {"path": "adapter", "weights": None, "config": None}],
    "Request": [
        {"sampling_config": tl.SamplingConfig(top_k=3), "logits_post_processor": None},
        {
            "num_return_sequences": 2,
            "logits_post_processor": print,
            **dict.fromkeys(["logits_post_processor_name", "guided_decoding_params", "external_draft_tokens_config"]),
        },
    ],
    "SamplingConfig": [{"num_return_sequences": 2}],
    "SamplingParams": [
        *(dict(max_tokens=500, beam_width=1, detokenize=True, **dict.fromkeys(GUIDES - {x})) for x in sorted(GUIDES)),
        {"max_tokens": 500, "stop": None} | dict.fromkeys(GUIDES),
    ],
    "upstream SamplingParams": [{"logits_processor": print, "exclude_input_from_output": True, "embedding_bias": None}],
}


def _chosen_for(kind):
    """TensorRT-LLM's LLM API has classes with the names of ours."""
    return CHOSEN.get("upstream " * (".upstream." in kind.__module__) + kind.__name__, [{}])


def _structs_of(kind):
    """Numbers differ from field to field, so that a test notices two fields that have changed places."""
    numbers = itertools.cycle(range(3, 100))
    return [_fill(types.type_info(kind), numbers, chosen) for chosen in _chosen_for(kind)]


def _fill(struct, numbers, chosen):
    return struct.cls(**{each.name: _example(each.type, numbers, each.default) for each in struct.fields} | chosen)


def _example(kind, numbers, default=msgspec.NODEFAULT):
    match kind:
        case types.UnionType():
            return _example(kind.types[0], numbers, default)
        case types.StructType():
            return _fill(kind, numbers, _chosen_for(kind.cls)[0])
        case types.BoolType():
            return default is not True
        case types.IntType():
            return next(number for number in numbers if number != default)
        case types.FloatType():
            return next(numbers) / 128
        case types.StrType():
            return f"text {next(numbers)}"
        case types.BytesType():
            return bytes([next(numbers)])
        case types.TimeDeltaType():
            return timedelta(milliseconds=next(numbers))
        case types.EnumType() | types.LiteralType():
            choices = list(kind.cls if isinstance(kind, types.EnumType) else kind.values)
            return next((each for each in reversed(choices) if each != default), default)
        case types.ListType() | types.VarTupleType():
            return (list if isinstance(kind, types.ListType) else tuple)([_example(kind.item_type, numbers)])
        case types.TupleType():
            return tuple(_example(item, numbers) for item in kind.item_types)
        case types.DictType():
            return {_example(kind.key_type, numbers): _example(kind.value_type, numbers)}
        case types.AnyType():
            return [next(numbers)]
    raise TypeError(f"No example of {kind}")


def examples_of(kind):
    """Returns nothing for a class that is not data, such as an executor."""
    if issubclass(kind, enum.Enum):
        return list(kind)
    if issubclass(kind, BaseException):
        return [kind("the reason")]
    if kind is tl.Response:
        return [tl.Response(3, _structs_of(tl.Result)[0], 4), tl.Response(5, "the reason", 6)]
    if kind is LoRARequest:
        return [LoRARequest("name", 3, "adapter")]
    if kind is tl.Logprob:
        return [tl.Logprob(-0.5, 2)]
    if issubclass(kind, tl.CompletionOutput):
        parts = [Part("reasoning", "a"), Part("content", "b"), Part("call", "{}", ToolCall(0, "call_1", "tool"))]
        return [kind(1, "ab", [2, 3], [{2: tl.Logprob(-0.5, 4)}], -1.5, "stop", "c", "b", [3], parts)]
    return _structs_of(kind) if issubclass(kind, msgspec.Struct) else []
