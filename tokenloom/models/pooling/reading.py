"""Builds a model's pooler from the files of sentence-transformers. Each of their settings is obeyed or refused."""

from pathlib import PurePosixPath
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.api.errors import ModelError
from tokenloom.api.pooling import PoolingInfo, PoolingMode
from tokenloom.api.validation import Positive
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.files import read_tensors
from tokenloom.models.checkpoint.reader import Reader
from tokenloom.models.pooling.pooler import ACTIVATIONS, Dense, Layer, Pooler, normalize
from tokenloom.models.spec import ModelSpec
from tokenloom.models.split import whole
from tokenloom.storage import layout
from tokenloom.storage.reading import reading

T = TypeVar("T")
Json = dict[str, Any]
Embedding = Literal["sentence_embedding"]  # the only one of a pipeline's features that a module may read or write

# The older form of a pooling's config has a switch for each mode. Their results are joined in this order.
SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# By task: what the first module's config may say of it. The last setting only tunes speed.
TRANSFORMER_SETTINGS: dict[str, Json] = {
    task: {
        "transformer_task": name,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": feature,
        "unpad_inputs": True,
    }
    for task, name, output, feature in [
        ("embed", "feature-extraction", "last_hidden_state", "token_embeddings"),
        ("score", "sequence-classification", "logits", "scores"),
    ]
}
# The modalities of an embedding model that puts its texts through the chat template.
AS_CHAT = TRANSFORMER_SETTINGS["embed"]["modality_config"] | {
    "message": {"method": "forward", "method_output_name": "last_hidden_state", "format": "flat"}
}


class Module(Struct):
    """One entry of modules.json."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        """The name of its class. That of another package's class keeps the package."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class Pipeline(Struct):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None
    activation_fn: str | None = None


class TextSettings(Struct):
    """What sentence_bert_config.json says of a text."""

    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    modality_config: Any = None


class PoolingSettings(Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class NormalizeSettings(Struct):
    module_input_name: Embedding = "sentence_embedding"
    module_output_name: Embedding | None = None


class DenseSettings(NormalizeSettings, kw_only=True):
    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def read_pooler(checkpoint: Checkpoint, spec: ModelSpec) -> Pooler:
    """Returns the model's pooler, or raises a ModelError that names the setting which stands in the way.

    An encoder without modules.json is a cross-encoder if it has a classifier, and otherwise takes the mean.
    """
    modules = _read(checkpoint, layout.MODULES, list[Module], [])
    pipeline = _read(checkpoint, layout.PIPELINE_CONFIG, Pipeline, {})
    if modules and (modules[0].kind != "Transformer" or PurePosixPath(modules[0].path).parts):
        first = f"{modules[0].type} in {modules[0].path!r}"
        raise ModelError(f"{layout.MODULES} starts with {first}, and only a Transformer in the top folder is supported")
    is_classifier = any(
        str(x).endswith("ForSequenceClassification") for x in checkpoint.config.get("architectures") or ()
    )
    if spec.classifier and is_classifier and len(modules) < 2:
        pooler = _cross_encoder(checkpoint, spec, pipeline)
    else:
        pooler = _embedder(checkpoint, spec, modules, pipeline)

    text, prompts = _text_settings(checkpoint, pooler.info.task), {k: v or "" for k, v in pipeline.prompts.items()}
    if pipeline.default_prompt_name not in (None, *prompts):
        name = pipeline.default_prompt_name
        raise ModelError(f"{layout.PIPELINE_CONFIG} has default_prompt_name={name!r}, and no prompt of that name")
    info = replace(
        pooler.info,
        num_token_types=spec.typed_positions.num_types if spec.typed_positions else 1,
        max_text_len=text.max_seq_length,
        lowers_case=text.do_lower_case,
        uses_chat_template=text.modality_config == AS_CHAT,
        prompts=prompts,
        default_prompt_name=pipeline.default_prompt_name,
    )
    return Pooler(info, pooler.layers, pooler.activation, 1 / spec.output_scale)


def _cross_encoder(checkpoint: Checkpoint, spec: ModelSpec, pipeline: Pipeline) -> Pooler:
    assert spec.classifier is not None
    config, reader, hidden = checkpoint.config, Reader(checkpoint, spec.names), whole(spec.hidden_size)
    labels = whole(len(config.get("id2label") or ()) or config.get("num_labels") or 2)
    layers = (
        Dense(_floats(reader.read(name, size, hidden)), _floats(reader.read(name, size, parameter="bias")), activation)
        for name, size, activation in zip(
            spec.classifier, (hidden, labels), (ACTIVATIONS["Tanh"], ACTIVATIONS["Identity"]), strict=True
        )
    )
    name = (
        pipeline.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or ("torch.nn.Sigmoid" if labels.size == 1 else "torch.nn.Identity")
    )
    return Pooler(PoolingInfo("score", ("cls",), labels.size), tuple(layers), _activation("activation_fn", str(name)))


def _embedder(checkpoint: Checkpoint, spec: ModelSpec, modules: list[Module], pipeline: Pipeline) -> Pooler:
    if pipeline.model_type != "SentenceTransformer":
        raise ModelError(
            f"{layout.PIPELINE_CONFIG} has model_type={pipeline.model_type!r}, which is supported only for an encoder "
            "with a sequence classifier, and no further modules"
        )
    if modules and [module.kind for module in modules[1:2]] != ["Pooling"]:
        second = modules[1].type if modules[1:] else "nothing"
        raise ModelError(f"{layout.MODULES} has {second} after the Transformer, and only a Pooling is supported there")
    modes, pools_prompt = _pooling(checkpoint, modules[1]) if modules else (("mean",), True)
    if not spec.is_bidirectional and modes != ("lasttoken",):
        where = modules[1].file(layout.CONFIG)
        raise ModelError(f"{where} has pooling_mode={', '.join(modes)}, and a decoder supports only lasttoken")

    size, layers = len(modes) * (spec.embedding_size or spec.hidden_size), list[Layer]()
    for module in modules[2:]:
        if module.kind == "Dense":
            layers.append(dense := _dense(checkpoint, module, size))
            size = len(dense.weight)
        elif module.kind == "Normalize":
            _read(checkpoint, module.file(layout.CONFIG), NormalizeSettings, {})
            layers.append(normalize)
        elif module.kind != "Dropout":
            raise ModelError(
                f"{layout.MODULES} has {module.type}; after the Pooling, Dense and Normalize are supported"
            )
    if (pipeline.truncate_dim or size) < size:
        size = pipeline.truncate_dim or size
        layers.append(lambda x: x[:size])
    normalizes = layers[-1:] == [normalize]
    info = PoolingInfo("embed", modes, size, normalizes, pools_prompt=pools_prompt)
    return Pooler(info, tuple(layers[:-1] if normalizes else layers))


def _pooling(checkpoint: Checkpoint, module: Module) -> tuple[tuple[PoolingMode, ...], bool]:
    """Returns a Pooling module's modes, and whether it takes in a prompt's tokens."""
    name = module.file(layout.CONFIG)
    settings, switches = _read(checkpoint, name, PoolingSettings), _read(checkpoint, name, Json)
    modes = settings.pooling_mode or [mode for switch, mode in SWITCHES.items() if switches.get(switch)] or "mean"
    return (modes,) if isinstance(modes, str) else tuple(modes), settings.include_prompt


def _dense(checkpoint: Checkpoint, module: Module, num_inputs: int) -> Dense:
    settings = _read(checkpoint, name := module.file(layout.CONFIG), DenseSettings)
    if settings.use_residual:
        raise ModelError(f"{name} has use_residual=True, which is not supported")
    path = next(filter(None, (checkpoint.path_of(module.file(each)) for each in layout.WEIGHTS)), None)
    if path is None:
        raise ModelError(f"File does not exist: {module.file(layout.WEIGHTS[0])}")
    tensors = read_tensors(path)

    def parameter(key: str, *shape: int) -> NDArray[np.float32]:
        if key not in tensors or tensors[key].shape != shape:
            raise ModelError(f"{module.file(path.name)} has no tensor {key} of the shape {list(shape)}")
        return _floats(tensors[key])

    bias = parameter("linear.bias", settings.out_features) if settings.bias else None
    activation = _activation("activation_function", settings.activation_function)
    return Dense(parameter("linear.weight", settings.out_features, num_inputs), bias, activation)


def _text_settings(checkpoint: Checkpoint, task: str) -> TextSettings:
    name = next(filter(checkpoint.path_of, layout.ENCODER_CONFIGS), layout.ENCODER_CONFIGS[0])
    text = _read(checkpoint, name, TextSettings, {})
    obeyed = TRANSFORMER_SETTINGS[task] | {"max_seq_length": text.max_seq_length, "do_lower_case": text.do_lower_case}
    for key, value in _read(checkpoint, name, Json, {}).items():
        if value and value != obeyed.get(key) and (task, key, value) != ("embed", "modality_config", AS_CHAT):
            raise ModelError(f"{name} has {key}={value!r:.300}, which is not supported")
    return text


def _activation(field: str, name: str) -> Layer:
    if not name.startswith("torch.") or (kind := name.rpartition(".")[2]) not in ACTIVATIONS:
        raise ModelError(f"{field}={name!r} is not supported; these of torch.nn are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[kind]


def _read(checkpoint: Checkpoint, name: str, kind: type[T], default: Any = None) -> T:
    """Reads one of the model's JSON files as `kind`. Only with a `default` may the file be missing."""
    if (path := checkpoint.path_of(name)) is None:
        if default is None:
            raise ModelError(f"File does not exist: {name}")
        return msgspec.convert(default, kind)
    with reading(path):
        try:
            return msgspec.json.decode(path.read_bytes(), type=kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{name} has a setting that is not supported: {error}") from None


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().numpy().copy()  # the tensor may be a view of a mapped file
