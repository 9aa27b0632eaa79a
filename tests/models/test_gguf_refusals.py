"""A GGUF file that is damaged, mislabelled or not supported gets one error that says what is wrong."""

import random
import struct

import gguf
import numpy as np
import pytest

import tokenloom as tl
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.families import describe
from tokenloom.storage.gguf.file import open_file
from tokenloom.text.tokenizer import Tokenizer

from gguf_files import write_gguf, write_with_tokenizer
from helpers import Engine

SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "types": ["Q8_0"]}


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    write_with_tokenizer(path := tmp_path_factory.mktemp("gguf") / "model.gguf", **SMALL)
    return path.read_bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_refused(path, message):
    with pytest.raises(tl.ModelError, match=message) as caught:
        Checkpoint(str(path))
    assert str(path.parent) in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "it is empty"),
        (lambda content: content[:6], "truncated or damaged"),
        (lambda content: content[:2000], "its header goes on past its 2000 bytes"),
        (lambda content: content[:-100], r"it is truncated \(\d+ of \d+ bytes\)"),
        (lambda content: content[:24] + bytes(10**6), "an empty name"),
        (lambda content: b"<!DOCTYPE html>", "neither a folder nor a GGUF file: it starts with b'<!DOCTYP'"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "GGUF version 1, which is not supported"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "big-endian"),
        (lambda content: content[:24] + struct.pack("<Q", 2**60) + content[32:], "a string of"),
    ],
)
def test_a_file_that_is_not_a_whole_gguf_file(content, path, damage, message):
    path.write_bytes(damage(content))
    assert_refused(path, message)


@pytest.mark.slow
def test_no_damage_to_a_header_gives_another_kind_of_error(content, path):
    path.write_bytes(content)
    rng, size = random.Random(0), min(tensor.offset for tensor in open_file(path)[1].values())
    vocabulary = range(content.index(b"tokenizer.ggml.tokens") + 60, content.index(b"tokenizer.ggml.eos_token_id"))
    num_refused = 0
    for place in rng.sample([place for place in range(size) if place not in vocabulary or place % 50 == 0], 300):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :])
        try:
            describe(Checkpoint(str(path)))
        except tl.ModelError:
            num_refused += 1
    assert num_refused > 150


def setting(key, value):
    return lambda file: file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def tensor(name, shape, held="F32"):
    def replace(file):
        file.tensors[0].pop(name, None)
        stored = gguf.GGMLQuantizationType[held]
        file.add_tensor(name, np.zeros(gguf.quant_shape_to_byte_shape(shape, stored), np.uint8), raw_dtype=stored)

    return replace


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            setting("general.architecture", "falcon"),
            "general.architecture='falcon': that architecture is not supported",
        ),
        (setting("general.architecture", "qwen2"), "has no qwen2.embedding_length"),
        (setting("general.type", "adapter"), "general.type='adapter': it is not a model"),
        (setting("llama.block_count", 2), "has no tensor blk.1.attn_norm.weight"),
        (setting("llama.block_count", 2**30), "llama.block_count=1073741824: it has only 12 tensors"),
        (
            setting("llama.feed_forward_length", 64),
            r"ffn_gate.weight .* shape \[32, 64\]; its metadata implies \[64, 64\]",
        ),
        (setting("llama.attention.head_count", 0), "head_count=0: expected a positive number"),
        (setting("llama.attention.head_count", [2, 4]), "head_count=<a list of 2>: expected a value of type int"),
        (setting("llama.attention.value_length", 16), "values must be as wide as keys"),
        (setting("llama.attention.causal", False), "llama.attention.causal=False: that setting is not supported"),
        (setting("llama.logit_scale", 0.5), "llama.logit_scale=0.5: that setting is not supported"),
        (setting("llama.rope.dimension_count", 16), "llama.rope.dimension_count=16: that setting is not supported"),
        (setting("llama.rope.scaling.type", "ntk"), "llama.rope.scaling.type='ntk': expected"),
        (setting("tokenizer.ggml.eos_token_id", 999), "eos_token_id=999: it has only 260 tokens"),
        (setting("tokenizer.ggml.tokens", ["a", "b"]), "tokens=<a list of 2>: the model has 260 tokens"),
        (tensor("blk.0.attn_q_norm.weight", (32,)), "blk.0.attn_q_norm.weight, for which its metadata has no place"),
        (tensor("rope_freqs.weight", (5,)), r"rope_freqs.weight .* implies \[16\]"),
        (tensor("output.weight", (260, 256), "Q3_K"), "output.weight .* has the type Q3_K, which is not supported"),
        (tensor("output.weight", (260, 64), "IQ4_NL"), "has the type IQ4_NL, which is not supported"),
    ],
)
def test_metadata_that_is_not_supported_or_disagrees_with_the_tensors(path, edit, message):
    write_with_tokenizer(path, edit, **SMALL)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("tokenizer.ggml.pre", "default"), "tokenizer.ggml.pre='default': that is not supported"),
        (setting("tokenizer.ggml.model", "rwkv"), "tokenizer.ggml.model='rwkv': that is not supported"),
        (setting("tokenizer.ggml.add_bos_token", True), "bos_token_id=None: that token is to be added"),
    ],
)
def test_a_tokenizer_that_is_not_supported_leaves_the_model_usable(path, edit, message):
    write_with_tokenizer(path, edit, **SMALL)
    with pytest.raises(tl.ModelError, match=message):
        Tokenizer.load(Checkpoint(str(path)).identity)


def test_a_split_file_needs_all_its_parts_under_their_own_names(path):
    write_gguf(path, max_tensors=8, **SMALL)
    first, second, third = sorted(path.parent.iterdir())
    third.rename(path)
    assert_refused(first, f"File does not exist: {third}")
    assert_refused(path, "is part 3 of 3, so its name must end in -00003-of-00003.gguf")
    third.write_bytes(second.read_bytes())
    assert_refused(first, "is part 2 of 3")


def test_a_wrong_name_or_option(content, path):
    assert_refused(path, "File does not exist")
    path.write_bytes(content)
    assert_refused(path.with_name("model.gguf:Q8_0"), "only a folder or a hub id takes a tag")
    with pytest.raises(tl.InvalidArgumentError, match="is a file, and only hub models have revisions"):
        Engine(path, revision="main")
    with pytest.raises(tl.TokenloomError, match="quantised"):
        Engine(path, model_impl="transformers")
