"""GGUF files of every type and architecture, against transformers on the weights that they encode."""

import copy
import ctypes
import functools

import gguf
import numpy as np
import pytest
import torch
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.kernels.formats import CUT_UNIT
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.gguf_blocks import UNPACKERS
from tokenloom.models.checkpoint.reader import stored_dtype
from tokenloom.models.families import describe
from tokenloom.storage.gguf.architectures import ARCHITECTURES, config_of
from tokenloom.storage.gguf.file import open_file
from tokenloom.storage.gguf.tensors import TYPES

from adapters import save_adapter
from gguf_files import MODELS, SIZES, encode, write_gguf
from helpers import (
    Engine,
    assert_matches_reference,
    bits_alone,
    bits_together,
    prompt_of,
    reference_logits,
    request,
    run,
    spread,
)
from selection import slow_except

PROMPT = prompt_of(40)
EXACT = {"activation_dtype": "float32"}
SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "types": ["F16"]}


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


@pytest.mark.parametrize("held", slow_except([held.name for held in TYPES], "Q4_K"))
def test_each_type_is_right_alone_and_across_ranks(tmp_path, held):
    model = write_gguf(path := tmp_path / "model.gguf", types=[held], num_hidden_layers=1)
    assert_matches_reference(model, PROMPT, *Engine(path, **EXACT).run(request(PROMPT)))
    assert_right_across_ranks(model, path, tp_size=2)


@pytest.mark.parametrize("name", slow_except(MODELS, "llama 3", "qwen 3 with experts", "gemma 2"))
def test_each_architecture_is_right_in_mixed_types_alone_and_across_ranks(files, name):
    model, path = files(name)
    assert_matches_reference(model, PROMPT, *Engine(path, **EXACT).run(request(PROMPT)))
    assert_right_across_ranks(model, path, tp_size=2)


def test_any_run_of_rows_comes_in_the_order_of_the_original_model(files):
    model, path = files("llama 3")
    stored = Checkpoint(str(path)).encoded[name := "model.layers.0.self_attn.q_proj.weight"]
    for rows in range(1), range(31, 33), range(50, 200), range(511, 512):
        assert stored.format.dequantize(stored.read(rows)).equal(model.get_parameter(name)[rows])


def test_llama_3_has_one_rope_at_any_length(files):
    assert describe(Checkpoint(str(files("llama 3")[1]))).long_rope_after is None


@pytest.mark.parametrize(("name", "depth"), [("gemma 2", 46), ("gemma 3", 62)])
def test_the_largest_gemmas_scale_their_queries_by_another_size(files, name, depth):
    metadata, tensors = open_file(files(name)[1])
    metadata._values[f"{MODELS[name][0]}.block_count"] = depth
    tensors |= dict.fromkeys(map(str, range(depth)))
    assert config_of(metadata, tensors)["query_pre_attn_scalar"] == SIZES["hidden_size"] // SIZES["num_attention_heads"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma 3", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.attention.head_count": 16}),  # Google's own
        ("qwen 2", {"qwen2.use_parallel_residual": True}),  # Qwen 1.5
    ],
)
def test_settings_that_published_files_have_in_vain_change_nothing(tmp_path, name, settings):
    def add(file):
        for key, value in settings.items():
            file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    write_gguf(plain := tmp_path / "plain.gguf", name, **SMALL)
    write_gguf(published := tmp_path / "published.gguf", name, edit=add, **SMALL)
    assert Checkpoint(str(published)).config == Checkpoint(str(plain)).config


def test_the_float32_gate_of_a_shared_expert_does_not_widen_the_model(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", "qwen 2 with experts", **SMALL)
    checkpoint = Checkpoint(str(path))
    assert stored_dtype(checkpoint, describe(checkpoint)) == torch.float16


def test_a_split_file_gives_the_bits_of_a_whole_one_by_any_of_its_names(files, tmp_path):
    write_gguf(tmp_path / "model.gguf", max_tensors=8)
    whole = Checkpoint(str(files("llama")[1]))
    for name in tmp_path, *tmp_path.glob("model-0000?-of-00003.gguf"):
        split = Checkpoint(str(name))
        assert len(split.identity.files) == 3 and split.config == whole.config
    assert Engine(tmp_path, **EXACT).run(request(PROMPT)) == Engine(whole.name, **EXACT).run(request(PROMPT))


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_an_adapter_of_the_original_model_fits_and_bits_do_not_depend_on_the_batch(tmp_path, tp_size):
    model = write_gguf(path := tmp_path / "model.gguf")
    adapter = save_adapter(
        copy.deepcopy(model), tmp_path / "adapter", 1, r=4, target_modules="all-linear", lora_alpha=1
    )
    requests = [request(PROMPT), request(PROMPT, lora_config=adapter.config)]
    with tl.Executor(path, spread(tp_size, 1, **EXACT)) as executor:
        for reference, sent in zip((model, adapter.model), requests, strict=True):
            result = run(executor, sent)
            assert_matches_reference(reference, PROMPT, result.output_token_ids[0], result.log_probs[0])
    with tl.Executor(path, spread(tp_size, 1, max_num_tokens=24)) as executor:
        assert bits_together(executor, requests) == bits_alone(executor, requests)


@pytest.mark.slow
def test_a_file_of_floats_runs_through_transformers_and_can_be_rounded_at_load(tmp_path):
    model = write_gguf(path := tmp_path / "model.gguf", "llama 3", ["F16"])
    assert_matches_reference(model, PROMPT, *Engine(path, model_impl="transformers").run(request(PROMPT)))
    model.half().save_pretrained(tmp_path / "original")
    ours, original = (
        Engine(each, quantization="int8").run(request(PROMPT, 1)) for each in (path, tmp_path / "original")
    )
    assert ours[0] == original[0] and ours[1] == pytest.approx(original[1], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_reads_the_same_model_from_the_files_of_these_tests(tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    model = write_gguf(path := tmp_path / "model.gguf", name, ["F32"])
    prompt = PROMPT[:8] if name == "phi 3" else PROMPT  # it ignores that model's window
    options = llama_cpp.llama_context_default_params()
    options.type_k = options.type_v = gguf.GGMLQuantizationType.F32
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    loaded = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    context, tokens = llama_cpp.llama_init_from_model(loaded, options), (ctypes.c_int32 * len(prompt))(*prompt)
    assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(prompt))) == 0
    theirs = llama_cpp.llama_get_logits_ith(context, -1)[: model.config.vocab_size]
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(loaded)
    limit = 1e-2 if "gemma" in name else 1e-4  # it looks GELU up in a table of float16
    assert theirs == pytest.approx(reference_logits(model, prompt)[-1].tolist(), abs=limit)
