"""Checkpoints that outside packages have quantised, whole and damaged. `quantized/write.py` has made them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.kernels.formats import CUT_UNIT
from tokenloom.kernels.grids import FP4, FP8, UINT4, UINT6, UINT8
from tokenloom.models.checkpoint import Checkpoint, runs
from tokenloom.models.checkpoint.reader import loaded_bytes, stored_dtype
from tokenloom.models.families import describe

from helpers import Engine, request, run, spread
from selection import slow_except

STORED = Path(__file__).parent / "quantized"
NAMES = sorted(path.parent.name for path in STORED.glob("*/config.json"))
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"
MIXED_LAYERS = {"lm_head": {"quant_algo": "FP8"}, Q: {"quant_algo": "NVFP4", "group_size": 16}}


def expected_of(name):
    expected = load_file(STORED / name / "expected.safetensors")
    return expected["prompt"].tolist(), expected["output"].tolist(), expected["log_probs"]


def spec_of(folder):
    return describe(Checkpoint(str(folder))).with_scale_group(CUT_UNIT)


def assert_right(name, folder=None, tp_size=1, pp_size=1):
    """Compares the log probs of every token at every position."""
    folder, (prompt, output, expected) = folder or STORED / name, expected_of(name)
    logits = sharded_logits(folder, spec_of(folder), prompt + output[:-1], tp_size, pp_size)
    torch.testing.assert_close(logits.log_softmax(1), expected, atol=1e-3, rtol=0)


def assert_generates(name, generate):
    prompt, output, expected = expected_of(name)
    tokens, log_probs = generate(request(prompt, len(output), end_id=[]))
    assert tokens == output
    assert log_probs == pytest.approx(expected[-len(output) :].amax(1).tolist(), abs=1e-3)


def formats_in(engine):
    """Returns the formats of the first layer's matrices in their order, and then of the embedding and the head."""
    weights = engine.runner.worker._decoder.weights
    matrices = [matrix for block in weights.blocks[:2] for matrix in block.matrices.values()]
    return [part.format for matrix in (*matrices, weights.embedding, weights.head) for part, _ in matrix.runs()]


def changed(tmp_path, name, settings=None, tensors=None):
    """Copies a checkpoint, with changes to its quantization_config, and to its tensors. None removes a tensor."""
    folder = shutil.copytree(STORED / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    if callable(settings):
        settings(config)
    elif settings:
        config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    stored = load((folder / "model.safetensors").read_bytes())
    for key, change in (tensors or {}).items():
        stored[key] = change(stored[key]) if callable(change) else change
    save_file({key: x.contiguous() for key, x in stored.items() if x is not None}, folder / "model.safetensors")
    return folder


def weights_with(**fields):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(fields)


def label_of(name):
    label = json.loads((STORED / name / "config.json").read_text())["quantization_config"]
    return lambda config: config.update(quantization_config=label)


def test_every_method_has_files():
    assert {name.partition("-")[0] for name in NAMES} == {"awq", "ct", "fp8", "gptq", "modelopt", "mxfp4"}


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_matches_transformers_on_the_weights_that_it_encodes(name, tp_size):
    assert_right(name, tp_size=tp_size)


@pytest.mark.parametrize("name", ["gptq-4-32-dynamic", "awq-64", "ct-w4a16-asymmetric", "ct-groups", "fp8-blocks"])
def test_slabs_may_end_within_a_word_or_a_tile(name, monkeypatch):
    monkeypatch.setattr(runs, "WEIGHTS_PER_SLAB", 29 * 64)
    assert_right(name)


def test_stages_have_their_own_layers_and_tables():
    assert_right("ct-groups", tp_size=2, pp_size=2)


@pytest.mark.parametrize("name", slow_except(NAMES, "ct-groups"))
def test_the_cpu_kernels_match_too(name):
    assert_generates(name, Engine(STORED / name, activation_dtype="float32").run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ct-groups", "mxfp4"])
def test_so_do_two_spawned_ranks(name):
    def generate(sent):
        with tl.Executor(str(STORED / name), spread(2, 1, activation_dtype="float32")) as executor:
            result = run(executor, sent)
        return result.output_token_ids[0], result.log_probs[0]

    assert_generates(name, generate)


def test_each_matrix_keeps_its_own_grid():
    formats = formats_in(Engine(STORED / "ct-groups"))
    assert not formats.pop(1).is_quantized  # the keys' matrix, which the config ignores
    assert formats == [FP8, UINT4, UINT4, FP4, UINT8, UINT8, UINT8]


def test_int4_leaves_alone_what_has_four_bits_already():
    assert formats_in(Engine(STORED / "gptq-4-128", quantization="int4")) == [UINT4] * 4 + [UINT6] * 2


@pytest.mark.parametrize("name", ["gptq-4-64-asymmetric", "ct-w8a8", "modelopt-nvfp4", "fp8-blocks", "mxfp4"])
def test_scales_count_for_the_memory_but_not_for_the_stored_type(name):
    checkpoint, spec = Checkpoint(str(STORED / name)), spec_of(STORED / name)
    assert stored_dtype(checkpoint, spec) == checkpoint.tensors["model.embed_tokens.weight"][1].dtype
    stored = sum(tensor.nbytes for key, (_, tensor) in checkpoint.tensors.items() if "g_idx" not in key)
    assert loaded_bytes(checkpoint, spec, None) == pytest.approx(stored, rel=0.07)


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("gptq-4-128", {"desc_act": True, "static_groups": True}, {}),
        ("gptq-4-128", {"sym": False}, {f"{Q}.g_idx": None}),
        ("gptq-v2-8-rows-asymmetric", {"desc_act": True}, {}),
        ("awq-64", {"version": "GEMM"}, {}),
        ("ct-w4a16", weights_with(actorder="weight"), {}),
        ("ct-w8a8", {"kv_cache_scheme": {"num_bits": 8}}, {f"{Q}.weight_zero_point": torch.zeros(64, 1).char()}),
        ("modelopt-nvfp4", {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}, {}),
        ("fp8-blocks", {"weight_block_size": None}, {}),
        ("ct-w8a8", lambda config: config.update(compression_config=config.pop("quantization_config")), {}),
    ],
)
def test_what_leaves_the_layout_alone_is_accepted(tmp_path, name, settings, tensors):
    assert_right(name, changed(tmp_path, name, settings, tensors))


def test_a_pruned_model_that_is_stored_dense_is_not_quantised(tmp_path):
    config = {"model_type": "llama", "compression_config": {"sparsity_config": {"format": "dense"}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not Checkpoint(str(tmp_path)).is_quantized


def test_a_zero_point_of_version_1_wraps_around(tmp_path):
    folder = changed(tmp_path, "gptq-4-64-asymmetric", tensors={f"{Q}.qzeros": lambda x: torch.full_like(x, 0x0F)})
    zeros = Checkpoint(str(folder)).encoded[f"{Q}.weight"].read(range(3)).zeros
    assert zeros.flatten().tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-4-128", {"desc_act": True}, "desc_act=True.*act-order"),
        ("gptq-4-128", {"bits": 3}, "bits=3.*4 or 8"),
        ("gptq-4-128", {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "dynamic.*mlp.*bits=2"),
        ("gptq-4-128", {"group_size": 24}, "group_size=24"),
        ("gptq-4-128", {"group_size": "128"}, "group_size='128'"),
        ("gptq-4-128", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4-128", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-4-128", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'.*'gptq'"),
        ("gptq-4-128", {"quant_method": None}, "quant_method=None"),
        ("gptq-4-128", lambda config: config.update(quantization_config="gptq"), "quantization_config='gptq'"),
        ("gptq-4-128", lambda config: config.update(model_type="cohere"), "quantised.*native family"),
        ("awq-64", {"version": "gemv"}, "version='gemv'"),
        ("ct-w4a16", weights_with(actorder="group"), "actorder='group'.*act-order"),
        ("ct-w4a16", weights_with(num_bits=2), "group_0.weights.num_bits=2"),
        ("ct-w4a16", weights_with(type="codebook"), "type='codebook'"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format='sparse-24"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config="),
        ("ct-w4a16", {"config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16="),
        ("fp8-blocks", {"weight_block_size": [128]}, r"weight_block_size=\[128\]"),
        ("fp8-blocks", {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
    ],
)
def test_the_config_alone_refuses_what_is_not_built(tmp_path, name, settings, message):
    (changed(tmp_path, name, settings) / "model.safetensors").unlink()
    with pytest.raises(tl.ModelError, match=message):
        Engine(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("gptq-4-32-experts", None, {f"{Q}.g_idx": lambda x: x.flip(0)}, "act-order.*q_proj.g_idx"),
        ("ct-w4a16-asymmetric", None, {f"{DOWN}.weight_g_idx": torch.arange(192) % 3}, "act-order.*weight_g_idx"),
        ("awq-64", None, {"model.layers.0.mlp.act.scales": torch.ones(192)}, "scaled activations.*act.scales"),
        ("gptq-4-128", {"bits": 8}, {}, r"as gptq, but .*qzeros has the shape \[1, 16\], and not \[1, 32\]"),
        ("gptq-4-128", {"group_size": 64}, {}, "as gptq, but .* has the shape"),
        ("gptq-4-128", {"checkpoint_format": "gptq_v2"}, {}, "qzeros does not fit sym=True"),
        ("gptq-4-128", {"quant_method": "awq"}, {}, "as awq, but .* has the shape"),
        ("gptq-4-128", None, {f"{Q}.scales": None}, "no tensor .*q_proj.scales"),
        ("gptq-4-128", None, {f"{Q}.qweight": None}, "no tensor .*q_proj.qweight"),
        ("gptq-4-128", None, {f"{Q}.qweight": torch.Tensor.float}, "qweight is torch.float32"),
        ("gptq-4-128", None, {f"{Q}.qweight": torch.Tensor.flatten}, "qweight has the shape"),
        ("gptq-4-128", lambda config: config.update(intermediate_size=256), {}, "its config implies"),
        ("gptq-4-128", label_of("ct-w4a16"), {}, "as compressed-tensors, but it has no tensor .*weight_packed"),
        ("awq-64", {"quant_method": "gptq"}, {}, "as gptq, but .* has the shape"),
        ("ct-w4a16", weights_with(num_bits=8), {}, "weight_packed has the shape"),
        ("ct-w4a16", weights_with(symmetric=False), {}, "no tensor .*weight_zero_point"),
        ("ct-w4a16-asymmetric", weights_with(symmetric=True), {}, "does not fit symmetric=True"),
        ("ct-w8a8", label_of("ct-fp8-channel"), {}, "is torch.int8, and not torch.float8_e4m3fn"),
        ("ct-nvfp4", label_of("modelopt-nvfp4"), {}, "as modelopt, but it has no tensor"),
        ("ct-groups", None, {f"{Q}.weight_scale": lambda x: x[:5]}, "any other layout"),
        ("fp8-blocks", None, {f"{Q}.weight": torch.Tensor.bfloat16}, "q_proj.weight is torch.bfloat16"),
        ("fp8-blocks", None, {f"{Q}.weight_scale_inv": None}, "no tensor .*q_proj.weight_scale_inv"),
        ("mxfp4", None, {"model.layers.0.mlp.experts.down_proj_scales": lambda x: x[:2]}, "scales has the shape"),
    ],
)
def test_tensors_that_do_not_fit_the_config_get_one_error(tmp_path, name, settings, tensors, message):
    with pytest.raises(tl.ModelError, match=message):
        Engine(changed(tmp_path, name, settings, tensors), kernels="reference")


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize("name", ["gptq-4-128", "ct-w4a16", "fp8-blocks"])
def test_quantised_tensors_need_a_config(tmp_path, name, model_impl):
    folder = changed(tmp_path, name, lambda config: config.pop("quantization_config"))
    with pytest.raises(tl.ModelError, match=r"is quantised .*, but no quantization_config says how"):
        Engine(folder, model_impl=model_impl)


@pytest.mark.parametrize(("name", "file"), [("awq-64", "model.safetensors"), ("modelopt-fp8", "hf_quant_config.json")])
def test_a_truncated_file_is_named(tmp_path, name, file):
    path = changed(tmp_path, name) / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(tl.ModelError, match=f"{file}: it is truncated"):
        Engine(path.parent)
