"""Gives a GGUF model's tensors the names that they have in transformers, and checks them against its settings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.api.errors import ModelError
from tokenloom.storage.gguf.architectures import ROPE_FACTORS, Config, config_of
from tokenloom.storage.gguf.file import open_file
from tokenloom.storage.gguf.metadata import Metadata
from tokenloom.storage.gguf.tensors import StoredTensor
from tokenloom.storage.gguf.tokens import end_tokens

PAIRED = "llama", "mistral", "mixtral", "ministral3"  # the model types whose queries and keys are stored reordered
WITH_HEAD_NORMS = "qwen3", "qwen3_moe", "gemma3_text"
WITH_FOUR_NORMS = "gemma2", "gemma3_text"


class GgufModel(NamedTuple):
    """A GGUF model as transformers would have it. Each expert's matrices are tensors of their own."""

    config: Config
    tensors: dict[str, StoredTensor]


class _Module(NamedTuple):
    stored: str  # GGUF's name
    name: str  # transformers' name, with `{}` for the expert where the first axis is the experts
    shape: tuple[int, ...]
    has_bias: bool = False


def open_model(first: Path) -> GgufModel:
    """Reads the headers of a model, given its first file. It raises a ModelError for all that a header can show."""
    metadata, stored = open_file(first)
    config = config_of(metadata, stored)
    config["eos_token_id"] = end_tokens(metadata, config["vocab_size"]) or None
    _take_rope_factors(metadata, config, stored)
    tensors: dict[str, StoredTensor] = {}
    for module in _modules(config):
        for parameter in ("weight", "bias") if module.has_bias else ("weight",):
            shape = module.shape if parameter == "weight" else module.shape[:1]
            tensor = _as_converted(_take(metadata, stored, f"{module.stored}.{parameter}", shape), module, config)
            if len(shape) == 3:
                tensors |= {f"{module.name.format(expert)}.weight": tensor.part(expert) for expert in range(shape[0])}
            else:
                tensors[f"{module.name}.{parameter}"] = tensor
    if stored:
        raise ModelError(f"{first} has the tensor {next(iter(stored))}, for which its metadata has no place")
    return GgufModel(config, tensors)


def _take(metadata: Metadata, stored: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    """Removes a tensor from `stored`, and returns it if it has this shape. GGUF may leave out a leading axis of 1."""
    if (tensor := stored.pop(name, None)) is None:
        raise ModelError(f"{metadata.path} has no tensor {name}")
    if shape not in (tensor.shape, (1, *tensor.shape)):
        raise ModelError(
            f"{name} in {tensor.path} has the shape {list(tensor.shape)}; its metadata implies {list(shape)}"
        )
    return replace(tensor, shape=shape)


def _take_rope_factors(metadata: Metadata, config: Config, stored: dict[str, StoredTensor]) -> None:
    """Takes out the tensors that have become part of the config."""
    num_pairs = int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1)) // 2
    for name in stored.keys() & ROPE_FACTORS:
        _take(metadata, stored, name, (num_pairs,))


def _as_converted(tensor: StoredTensor, module: _Module, config: Config) -> StoredTensor:
    """Notes what llama.cpp's converter has done to a tensor."""
    if config["model_type"] in PAIRED and module.name.endswith(("q_proj", "k_proj")):
        return replace(tensor, paired_head_size=config["head_dim"])
    if config["model_type"].startswith("gemma") and module.name.endswith("norm"):
        return replace(tensor, added=1.0)
    return tensor


def _modules(config: Config) -> Iterator[_Module]:
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    yield _Module("token_embd", "model.embed_tokens", table)
    layer = [*_norms(config), *_attention(config), *_feed_forward(config)]
    for number in range(config["num_hidden_layers"]):
        for module in layer:
            yield module._replace(stored=f"blk.{number}.{module.stored}", name=f"model.layers.{number}.{module.name}")
    yield _Module("output_norm", "model.norm", (hidden,))
    if not config["tie_word_embeddings"]:
        yield _Module("output", "lm_head", table)


def _norms(config: Config) -> list[_Module]:
    names = {"attn_norm": "input", "ffn_norm": "post_attention"}
    if config["model_type"] in WITH_FOUR_NORMS:
        names |= {
            "post_attention_norm": "post_attention",
            "ffn_norm": "pre_feedforward",
            "post_ffw_norm": "post_feedforward",
        }
    return [_Module(stored, f"{name}_layernorm", (config["hidden_size"],)) for stored, name in names.items()]


def _attention(config: Config) -> Iterator[_Module]:
    model_type, hidden, head_size = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    widths = {"qkv": queries + 2 * keys} if model_type == "phi3" else {"q": queries, "k": keys, "v": keys}
    has_biases = config.get("attention_bias", False)
    has_qkv_bias = has_biases or config.get("qkv_bias", model_type == "qwen2")
    for part, width in widths.items():
        yield _Module(f"attn_{part}", f"self_attn.{part}_proj", (width, hidden), has_qkv_bias)
    yield _Module("attn_output", "self_attn.o_proj", (hidden, queries), has_biases)
    if model_type in WITH_HEAD_NORMS:
        yield from (_Module(f"attn_{part}_norm", f"self_attn.{part}_norm", (head_size,)) for part in "qk")


def _feed_forward(config: Config) -> Iterator[_Module]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]

    def mlp(suffix: str, owner: str, inner: int, *experts: int) -> Iterator[_Module]:
        for part, in_mixtral in ("gate", "w1"), ("up", "w3"), ("down", "w2"):
            name = in_mixtral if config["model_type"] == "mixtral" else f"{part}_proj"
            shape = (hidden, inner) if part == "down" else (inner, hidden)
            yield _Module(f"ffn_{part}{suffix}", f"{owner}.{name}", (*experts, *shape), config.get("mlp_bias", False))

    if count := config.get("num_experts", config.get("num_local_experts", 0)):
        block = "block_sparse_moe" if config["model_type"] == "mixtral" else "mlp"
        yield _Module("ffn_gate_inp", f"{block}.gate", (count, hidden))
        yield from mlp("_exps", f"{block}.experts.{{}}", config.get("moe_intermediate_size") or inner, count)
        if config["model_type"] == "qwen2_moe":
            yield _Module("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, hidden))
            yield from mlp("_shexp", "mlp.shared_expert", config["shared_expert_intermediate_size"])
    elif config["model_type"] == "phi3":
        yield _Module("ffn_up", "mlp.gate_up_proj", (2 * inner, hidden))
        yield _Module("ffn_down", "mlp.down_proj", (hidden, inner))
    else:
        yield from mlp("", "mlp", inner)
