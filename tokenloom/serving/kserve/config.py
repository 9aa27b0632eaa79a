"""Reads the settings that apply here from a FasterTransformer `config.pbtxt`."""

from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.greedy import apply_kserve_rule

# Maps each parameter, in its older and newer spellings, to our name for it and its type.
PARAMETERS = {
    **dict.fromkeys(["candidate_num", "top_k"], ("top_k", int)),
    **dict.fromkeys(["probability_threshold", "top_p"], ("top_p", float)),
    "temperature": ("temperature", float),
    "repetition_penalty": ("repetition_penalty", float),
    "tensor_para_size": ("tp_size", int),
    **dict.fromkeys(["layer_para_size", "pipeline_para_size"], ("pp_size", int)),
}


class FasterTransformerConfig(NamedTuple):
    """Holds a config's model name, parallel sizes and sampling defaults."""

    name: str | None
    tensor_parallel_size: int | None
    pipeline_parallel_size: int | None
    defaults: dict[str, float]

    @classmethod
    def read(cls, path: Path) -> "FasterTransformerConfig":
        try:
            text = path.read_text(encoding="utf-8-sig")
            config = text_format.Parse(text, model_config_pb2.ModelConfig(), allow_unknown_field=True)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise InvalidArgumentError(f"{path} is not a config.pbtxt in UTF-8: {error!s:.300}") from None
        if not (config.name or config.parameters):
            raise InvalidArgumentError(f"{path} is not a config.pbtxt: it has neither a name nor parameters")
        values = {}
        for key in PARAMETERS.keys() & config.parameters.keys():
            (name, kind), given = PARAMETERS[key], config.parameters[key].string_value
            try:
                values[name] = kind(given)
            except ValueError:
                raise InvalidArgumentError(f"{path} has {key}={given!r}: expected {kind.__name__}") from None
        sizes = values.pop("tp_size", None), values.pop("pp_size", None)
        defaults = {name: value for name, value in apply_kserve_rule(values).items() if value is not None}
        return cls(config.name or None, *sizes, defaults)
