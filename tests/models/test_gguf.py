"""GGUF files of every type and architecture, against transformers on the weights that they encode."""

import functools

import gguf
import numpy as np
import pytest
import torch
from gguf_files import MODELS, encode, write_gguf
from threaded_ranks import sharded_logits

from tokenloom.kernels.formats import CUT_UNIT
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.gguf_blocks import UNPACKERS
from tokenloom.models.families import describe
from tokenloom.storage.gguf.architectures import ARCHITECTURES
from tokenloom.storage.gguf.tensors import TYPES

from helpers import Engine, assert_matches_reference, prompt_of, reference_logits, request

PROMPT = prompt_of(40)
EXACT = {"activation_dtype": "float32", "kernels": "reference"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A function from one of `MODELS` to transformers' model and its file, in which the types are mixed."""
    root = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda name: (write_gguf(root / f"{name}.gguf", name), root / f"{name}.gguf"))


def assert_right_across_ranks(model, path, tp_size):
    spec = describe(Checkpoint(str(path))).with_scale_group(CUT_UNIT)
    prompt = PROMPT[: spec.long_rope_after]
    found, expected = sharded_logits(path, spec, prompt, tp_size), reference_logits(model, prompt)
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=0)


def test_every_architecture_has_a_model():
    assert {architecture for architecture, *_ in MODELS.values()} == ARCHITECTURES.keys()


@pytest.mark.parametrize("held", UNPACKERS, ids=lambda held: held.name)
def test_blocks_unpack_to_the_weights_that_the_gguf_package_reads_and_keep_their_size(held):
    rng, (format, unpack), (_, num_bytes) = np.random.default_rng(0), UNPACKERS[held], gguf.GGML_QUANT_SIZES[held]
    data = encode(rng.normal(size=(5, 768)).astype(np.float32), held, rng)
    stored = unpack(torch.from_numpy(data).view(5, -1, num_bytes))
    assert stored.format == format and format.dequantize(stored).equal(torch.from_numpy(gguf.dequantize(data, held)))
    scales = stored.scales, stored.mins, stored.block_scales, stored.block_mins
    size = stored.values.numel() * format.bits / 8 + sum(each.nbytes for each in scales if each is not None)
    assert size <= 1.03 * data.nbytes


@pytest.mark.parametrize("held", [held.name for held in TYPES])
def test_each_type_is_right_alone_and_across_ranks(tmp_path, held):
    model = write_gguf(path := tmp_path / "model.gguf", types=[held], num_hidden_layers=1)
    assert_matches_reference(model, PROMPT, *Engine(path, **EXACT).run(request(PROMPT)))
    assert_right_across_ranks(model, path, tp_size=2)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_right_in_mixed_types_alone_and_across_ranks(files, name):
    model, path = files(name)
    assert_matches_reference(model, PROMPT, *Engine(path, **EXACT).run(request(PROMPT)))
    assert_right_across_ranks(model, path, tp_size=2)
