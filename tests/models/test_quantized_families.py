"""Every family runs with its matrices on a stored grid: whole, over ranks, with adapters, and in mixed formats."""

import json

import pytest
import torch
from safetensors.torch import load, save_file
from threaded_ranks import sharded_logits

import tokenloom as tl
from tokenloom.kernels.formats import CUT_UNIT
from tokenloom.kernels.grids import UINT4, UINT6
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.checkpoint.matrices import MatrixReader
from tokenloom.models.families import describe
from tokenloom.models.sharding import Shard
from tokenloom.models.split import Split

from adapters import save_adapter
from helpers import (
    Engine,
    assert_matches_reference,
    prompt_of,
    reference_logits,
    request,
    tiny_model,
    warnings_in,
)
from selection import slow_except
from tiny_models import SIZES, WRAPPED

FAMILIES = [family for family in (*SIZES, *WRAPPED) if family != "gpt2"]  # only GPTQ's writers take its matrices
PROMPT = prompt_of(21)
# So wide that two ranks can each have whole runs of 32 inputs.
WIDER = {
    **dict.fromkeys(["head_dim", "global_head_dim", "v_head_dim", "d_kv"], 32),
    **dict.fromkeys(["linear_value_head_dim", "mamba_head_dim"], 16),
    **dict.fromkeys(["hidden_size_per_layer_input", "n_embd"], 64),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 70),
    **dict.fromkeys(["shared_intermediate_size", "moe_intermediate_size"], 70),
    "hidden_size": 96,
}


def quantized(folder, family, bits_of=lambda name: 4, group=32, **changes):
    """Saves a model as compressed-tensors lays it out. Returns transformers' model with the weights that it encodes.

    Every matrix that `bits_of` gives a width is rounded, even routers and tables. Its last group need not be whole.
    """
    sizes = SIZES[WRAPPED[family][0] if family in WRAPPED else family]
    model = tiny_model(family, **{name: size for name, size in WIDER.items() if name in sizes} | changes)
    for each in folder, folder / "floats":
        model.save_pretrained(each)
    floats, stored = load((folder / "model.safetensors").read_bytes()), {}
    for name, weight in list(floats.items()):
        if weight.ndim == 2 and name.endswith(".weight") and (bits := bits_of(name)):
            floats[name], parts = rounded(weight, bits, group)
            stored |= {f"{name}_{part}": tensor for part, tensor in parts.items()}
        else:
            stored[name] = weight
    save_file(stored, folder / "model.safetensors")
    save_file(floats, folder / "floats" / "model.safetensors")
    groups = {str(bits): {"weights": {"num_bits": bits, "group_size": group}} for bits in (4, 8)}
    label = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": label}))
    return type(model).from_pretrained(folder / "floats", attn_implementation="eager", experts_implementation="eager")


def rounded(weight, bits, group):
    (outputs, inputs), top = weight.shape, 2 ** (bits - 1)
    groups = torch.nn.functional.pad(weight, (0, -inputs % group)).view(outputs, -1, group)
    scales = (groups.abs().amax(2, keepdim=True) / (top - 1)).half().float()  # so that float32 holds each weight
    levels = (groups / scales).round()
    codes = (levels + top).to(torch.uint8).flatten(1)
    words = (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    packed = words[:, : -(-inputs * bits // 32)].contiguous()
    parts = {"packed": packed, "scale": scales[..., 0], "shape": torch.tensor(weight.shape)}
    return (levels * scales).flatten(1)[:, :inputs].contiguous(), parts


def spec_of(folder):
    return describe(Checkpoint(str(folder))).with_scale_group(CUT_UNIT)


def assert_runs_like(model, engine, **options):
    source = prompt_of(9) if model.config.is_encoder_decoder else None
    prompt = [0] if source else PROMPT
    outcome = engine.run(request(prompt, 3, encoder_input_token_ids=source, end_id=[], **options))
    assert_matches_reference(model, prompt, *outcome, encoder_input=source)


def assert_ranks_run_like(model, folder):
    logits = sharded_logits(folder, spec_of(folder), PROMPT, tp_size=2, pp_size=2)
    torch.testing.assert_close(logits.log_softmax(1), reference_logits(model, PROMPT).log_softmax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", slow_except(FAMILIES, "deepseek_v3"))
def test_a_family_matches_transformers_whole_and_over_ranks(tmp_path, family):
    model = quantized(tmp_path, family)
    assert_runs_like(model, Engine(tmp_path, activation_dtype="float32"))
    if family != "t5":
        assert_ranks_run_like(model, tmp_path)


@pytest.mark.parametrize("family", slow_except(["gptj", "qwen3_5_text"], "gptj"))
def test_runs_of_one_matrix_may_differ_in_format_even_if_they_are_reordered(tmp_path, family):
    widths = {"k_proj": 8, "v_proj": None, "in_proj_a": None, "in_proj_z": 8}
    model = quantized(tmp_path, family, lambda name: widths.get(name.split(".")[-2], 4))
    assert_runs_like(model, Engine(tmp_path, activation_dtype="float32"))
    assert_ranks_run_like(model, tmp_path)
    reader = MatrixReader(Checkpoint(str(tmp_path)), spec := spec_of(tmp_path), None)
    plan = reader.plan(next(iter(spec.blocks[0].matrices(Split()).values())).in_layer(0))
    parts = [((x.format, x.scaling) if x.scaling else None, x.shape[0]) for x in reader.read(plan)]
    assert len(parts) > 2 and plan.parts == parts


@pytest.mark.parametrize("family", slow_except(["llama", "mixtral"], "llama"))
def test_a_gate_or_an_expert_in_another_format_is_widened_with_one_warning(tmp_path, caplog, family):
    odd_one = "up_proj" if family == "llama" else "experts.3.w2"
    model = quantized(tmp_path, family, lambda name: 8 if odd_one in name else 4)
    assert_runs_like(model, Engine(tmp_path, kernels="reference", activation_dtype="float32"))
    assert sum("held as floats" in text for text in warnings_in(caplog)) == 1


@pytest.mark.parametrize("family", slow_except(["llama", "deepseek_v3"], "llama"))
def test_an_adapter_changes_quantised_matrices(tmp_path, family):
    model = quantized(tmp_path, family, lambda name: 8 if "v_proj" in name else 4)
    targets = "all-linear" if family == "llama" else ["q_b_proj", "kv_b_proj", "o_proj"]
    adapter = save_adapter(model, tmp_path / "adapter", 1, r=4, target_modules=targets)
    assert_runs_like(adapter.model, Engine(tmp_path, activation_dtype="float32"), lora_config=adapter.config)


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3_moe", "deepseek_v3"], "llama"))
def test_the_bits_are_the_same_in_any_batch(tmp_path, family):
    quantized(tmp_path, family, lambda name: 8 if "v_proj" in name else 4)
    alone, crowded = Engine(tmp_path, num_threads=1), Engine(tmp_path, num_threads=3, max_num_tokens=13)
    ids = [crowded.add(request(prompt)) for prompt in (prompt_of(5), PROMPT, prompt_of(30))]
    assert list(map(crowded.finish, ids))[1] == alone.run(request(PROMPT))


@pytest.mark.parametrize("quantization", slow_except(["int8", "int4"], "int4"))
def test_a_quantised_checkpoint_is_rounded_again_as_its_weights_would_be(tmp_path, quantization):
    quantized(tmp_path, "llama", lambda name: None if "k_proj" in name else 8)
    ours, floats = (Engine(x, quantization=quantization).run(request(PROMPT)) for x in (tmp_path, tmp_path / "floats"))
    assert ours == floats != Engine(tmp_path).run(request(PROMPT))


def test_a_tied_head_shares_the_quantised_embedding(tmp_path):
    quantized(tmp_path, "llama", tie_word_embeddings=True)
    weights = Engine(tmp_path).runner.worker._decoder.weights
    assert weights.head.format == UINT4 and weights.head.weights is weights.embedding.weights


@pytest.mark.slow
@pytest.mark.parametrize("group", [16, 48])
def test_a_group_may_be_any_multiple_of_16(tmp_path, group):
    model = quantized(tmp_path, "llama", group=group)
    assert_runs_like(model, Engine(tmp_path, activation_dtype="float32"))
    assert_ranks_run_like(model, tmp_path)


def test_a_wrapper_may_have_the_label_in_its_text_config(tmp_path):
    model = quantized(tmp_path, "llava")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_ranks_run_like(model, tmp_path)


def test_ranks_that_would_cut_a_group_are_refused(tmp_path):
    quantized(tmp_path, "llama")
    with pytest.raises(tl.InvalidArgumentError, match=r"tensor_parallel_size=6.*whole groups of 32"):
        Shard(spec_of(tmp_path), 6)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("model_impl", slow_except(["native", "transformers"], "native"))
def test_int4_gives_the_head_more_bits(tmp_path, model_impl, is_tied):
    tiny_model(tie_word_embeddings=is_tied).save_pretrained(tmp_path)
    engine = Engine(tmp_path, quantization="int4", model_impl=model_impl)
    decoder = engine.runner.worker._decoder
    if model_impl == "native":
        embedding, head = decoder.weights.embedding, decoder.weights.head
    else:
        embedding = decoder._packed.matrices["model.embed_tokens"]
        head = decoder._packed.matrices.get("lm_head", embedding)
    assert (embedding.format, head.format) == (UINT6 if is_tied else UINT4, UINT6)
    assert len(engine.run(request(PROMPT, end_id=[]))[0]) == 8


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "t5", "gpt_oss", "deepseek_v3", "gemma4_text"])
def test_int4_rounds_any_family_as_its_twin_does(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    sent = request([0], encoder_input_token_ids=PROMPT) if family == "t5" else request(PROMPT)
    ours, twin = (
        Engine(tmp_path, kernels=kernels, quantization="int4", activation_dtype="float32").run(sent)
        for kernels in ("cpu", "reference")
    )
    assert ours[0] == twin[0] and ours[1] == pytest.approx(twin[1], abs=1e-3)
