"""Knows which of the files in a folder or a hub repository shape a model."""

import glob
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tokenloom.api.errors import ModelError
from tokenloom.storage.reading import read_json, reading

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # how ModelOpt has quantised the weights, which the config may not say
QUANTIZATION_FIELDS = ("quantization_config", "compression_config")  # of a config, or of its `text_config`
PROCESSOR_TEMPLATE = "chat_template.json"  # a multimodal model may keep its chat template only here
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
INDEX = ".index.json"  # the suffix of the file that lists the shards, where weights have several

# sentence-transformers' files, which say how a text becomes a vector. Each module has a folder besides.
MODULES, PIPELINE_CONFIG = "modules.json", "config_sentence_transformers.json"
ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
ENCODER_CONFIGS = tuple(f"sentence_{name}_config.json" for name in ENCODER_TYPES)
POOLING_SETTINGS = (MODULES, PIPELINE_CONFIG, *ENCODER_CONFIGS)

SENTENCEPIECE_MODELS = (
    *("tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model"),
)
# Each of these is enough for a tokenizer's vocabulary. So are the two of BPE_VOCABULARY together.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tekken.json", "vocab.txt", "tiktoken.model"),
    *SENTENCEPIECE_MODELS,
)
BPE_VOCABULARY = ("vocab.json", "merges.txt")
TOKENIZER_SETTINGS = (
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", PROCESSOR_TEMPLATE),
)
# The config counts, because it can decide the tokenizer's class.
TOKENIZER_FILES = (CONFIG, *TOKENIZER_SETTINGS, *VOCABULARIES, *BPE_VOCABULARY, "bpe.codes", "source.spm", "target.spm")

KEPT_TOKENIZER = "starting-tokenizer"  # within the folder of an update: copies of those files from the model's own


def find(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the names of the folder's files that match any of the patterns."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [str(path.relative_to(folder)) for path in sorted(paths) if path.is_file()]


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def choose_weights(names: Collection[str]) -> str | None:
    """Returns the file to take the weights from, which holds them all or is their index, or None if there is none."""
    return next((each for name in WEIGHTS for each in (name, name + INDEX) if each in names), None)


def shards_of(folder: Path, weights: str) -> list[str]:
    """Returns the names of the files that hold tensors, given the choice of `choose_weights`."""
    if not weights.endswith(INDEX):
        return [weights]
    with reading(folder / weights):
        return sorted({str(shard) for shard in read_json(folder / weights)["weight_map"].values()})


def quantization_in(config: dict[str, Any]) -> tuple[str, Any] | None:
    """Returns the name and the value of the field that says how a config's weights are quantised, if it has one."""
    owners = (owner for owner in (config, config.get("text_config")) if isinstance(owner, dict))
    fields = ((name, owner.get(name)) for owner in owners for name in QUANTIZATION_FIELDS)
    return next(((name, value) for name, value in fields if value), None)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the same model in floats."""
    kept = {name: value for name, value in config.items() if name not in QUANTIZATION_FIELDS}
    return kept | ({"text_config": without_quantization(text)} if (text := kept.get("text_config")) else {})


def is_encoder(config: dict[str, Any]) -> bool:
    """Whether a config is that of an encoder. The same model types can also be trained as decoders."""
    return config.get("model_type") in ENCODER_TYPES and not config.get("is_decoder")


def module_files(folder: Path, names: Collection[str] | None = None) -> list[str]:
    """Returns the configs and weights of the modules that the folder's modules.json lists.

    They are sought among `names`, such as a hub repository's files, or else in the folder.
    """
    files = []
    with suppress(OSError, ValueError, TypeError, KeyError):  # a damaged list is reported when it is needed
        for path in (Path(module["path"]) for module in json.loads((folder / MODULES).read_bytes())):
            if path.parts and not path.is_absolute() and ".." not in path.parts:
                patterns = [glob.escape(str(path / name)) for name in (CONFIG, *WEIGHTS)]
                found = find(folder, patterns) if names is None else matching(names, patterns)
                own = [Path(each).name for each in found]
                files += [str(path / name) for name in own if name in (CONFIG, choose_weights(own))]
    return files


def checkpoint_files(folder: Path) -> list[str]:
    """Returns the names of the configs and weights that a rank would read, as far as the folder has them."""
    names = [CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, *POOLING_SETTINGS, *module_files(folder)]
    if weights := weights_in(folder):
        names.append(weights)
        with suppress(ModelError):  # a damaged index is reported when the weights are needed
            names += shards_of(folder, weights)
    return [name for name in dict.fromkeys(names) if (folder / name).is_file()]


def has_checkpoint(folder: Path) -> bool:
    """Whether the folder has a config and every shard of the weights."""
    with suppress(ModelError):
        if weights := weights_in(folder):
            return all((folder / name).is_file() for name in (CONFIG, *shards_of(folder, weights)))
    return False


def has_vocabulary(folder: Path) -> bool:
    return bool(find(folder, VOCABULARIES)) or all((folder / name).is_file() for name in BPE_VOCABULARY)


def weights_in(folder: Path) -> str | None:
    """Returns what `choose_weights` chooses of a folder's files."""
    return choose_weights(find(folder, [name + suffix for name in WEIGHTS for suffix in ("", INDEX)]))
