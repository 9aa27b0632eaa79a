"""Writes the checkpoints in this folder with the packages that people quantise with, and what each should compute.

Those packages also turn the stored tensors back into floats, on which transformers runs. No code of Tokenloom's takes
part. The tests need only the files. To write some or all of them anew, in an environment of its own:

    pip install auto-round==0.16.1 autoawq==0.2.9 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0
    PYTHONPATH=tests python tests/models/quantized/write.py [NAME ...]
"""

import importlib.util
import json
import runpy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny_models import tiny_model

HERE, WEIGHTS = Path(__file__).parent, "model.safetensors"
KEPT = {"config.json", "hf_quant_config.json", WEIGHTS}
PROMPT, NUM_NEW = [5, 90, 17, 33, 64, 8, 71, 20], 6

# Two ranks cut the inner width in the middle of a group of 64, and the heads in the middle of one of 128.
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 1, "vocab_size": 96}
WIDE = SMALL | {"hidden_size": 128, "intermediate_size": 128, "tie_word_embeddings": True}
MIXTURE = SMALL | {"head_dim": 16, "num_experts_per_tok": 2}
QWEN_MIXTURE = MIXTURE | {"num_experts": 3, "moe_intermediate_size": 64}
GPT_2 = {"n_embd": 64, "n_layer": 1, "n_inner": 128, "n_positions": 32, "vocab_size": 96}


def model_of(family="llama", sizes=SMALL, dtype=torch.bfloat16):
    return tiny_model(family, **sizes).to(dtype)


def label(folder, quantization_config):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def take(tensors, marker):
    """Removes the modules that have the tensor `marker`, all but their biases, and yields each with its tensors."""
    for module in [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]:
        names = [name for name in tensors if name.rpartition(".")[0] == module and not name.endswith(".bias")]
        yield module, {name.rpartition(".")[2]: tensors.pop(name) for name in names}


# Each writer fills a folder, and returns the weights that it encodes as floats.


def by_auto_round(folder, format, model=model_of, **options):
    from auto_round import AutoRound

    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        rounder = AutoRound(model(dtype=torch.float16), tokenizer, iters=0, disable_opt_rtn=True, **options)
        rounder.quantize_and_save(scratch, format=format)
        shutil.copytree(next(Path(scratch).rglob(WEIGHTS)).parent, folder, dirs_exist_ok=True)
    return read_awq(folder) if format == "auto_awq" else read_gptq(folder, "qlinear_torch_zp")


def gptq_by_layers(folder, bits, group_size, version):
    """auto-round exports only symmetric weights in version 1, but has layers that pack any, with either zero points."""
    layers = "qlinear_torch_zp" if version == "gptq" else "qlinear_torch"
    model = model_of(dtype=torch.float16)
    for name, linear in list(model.model.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer = quant_linear(layers)(bits, group_size, linear.in_features, linear.out_features, False, g_idx=True)
            low, high = linear.weight.float().unflatten(1, (-1, layer.group_size)).aminmax(dim=2)
            scales = (high - low) / (2**bits - 1)
            layer.device = "cpu"
            layer.pack(linear.float(), scales, (-low / scales).round().int(), device="cpu")
            model.model.set_submodule(name, layer)
    model.save_pretrained(folder)
    fields = {"bits": bits, "group_size": group_size, "sym": False, "desc_act": False, "checkpoint_format": version}
    label(folder, {"quant_method": "gptq"} | fields)
    return read_gptq(folder, layers)


def quant_linear(layers):
    return importlib.import_module(f"auto_round_extension.torch.{layers}").QuantLinear


def read_gptq(folder, layers):
    tensors, is_gpt_2 = load_file(folder / WEIGHTS), "gpt2" in (folder / "config.json").read_text()
    for module, parts in take(tensors, "qweight"):
        inputs, (num_groups, outputs) = len(parts.pop("g_idx")), parts["scales"].shape
        bits = 32 * len(parts["qweight"]) // inputs
        layer = quant_linear(layers)(bits, inputs // num_groups, inputs, outputs, False)
        layer.load_state_dict(parts)
        by_input = layer.float()(torch.eye(inputs))
        tensors[f"{module}.weight"] = by_input if is_gpt_2 else by_input.T
    return tensors


def read_awq(folder):
    # Importing autoawq itself would import all its models, which need an old transformers.
    source = Path(importlib.util.find_spec("awq").origin).parent / "utils" / "packing_utils.py"
    dequantize, tensors = runpy.run_path(str(source))["dequantize_gemm"], load_file(folder / WEIGHTS)
    for module, parts in take(tensors, "qweight"):
        group_size = len(parts["qweight"]) // len(parts["scales"])
        weight = dequantize(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group_size)
        tensors[f"{module}.weight"] = weight.T
    return tensors


def by_compressed_tensors(folder, groups, ignore=("lm_head",), model=model_of):
    """Each of `groups` is its targets, one of the package's presets, and changes to that one's weights."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    schemes, model = {}, model()
    for i, (targets, preset, changes) in enumerate(groups):
        schemes[f"group_{i}"] = scheme = ct.preset_name_to_scheme(preset, targets)
        scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    quantized = {name: each.quantization_scheme.weights for name, each in model.named_modules() if has_scheme(each)}
    for name, args in quantized.items():
        calibrate(model.get_submodule(name), args)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    # Its compressors would round the result to the scales' type, so this takes their steps with float32 scales.
    tensors = load_file(folder / WEIGHTS)
    for module, parts in take(tensors, "weight_scale"):
        args, scales, zeros = quantized[module], parts["weight_scale"], parts.get("weight_zero_point")
        if (packed := parts.get("weight_packed")) is None:
            codes = parts["weight"]
        elif args.type == "float":
            codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        else:
            codes = unpack_from_int32(packed, args.num_bits, parts["weight_shape"])
            if zeros is not None:
                zeros = unpack_from_int32(zeros, args.num_bits, scales.shape, packed_dim=0)
        scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
        global_scale = parts.get("weight_global_scale")
        tensors[f"{module}.weight"] = dequantize(codes, scales, zeros, args, global_scale=global_scale)
    return tensors


def has_scheme(module):
    return hasattr(module, "quantization_scheme")


def calibrate(module, args):
    """Sets a module's scales from the range of its weights, as llm-compressor's plainest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = module.weight.data
    height, width = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -weight.shape[0] % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = generate_gparam(*weight.aminmax()) if hasattr(module, "weight_global_scale") else None
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, global_scale)
    found = {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": global_scale}
    for name, parameter in module.named_parameters(recurse=False):
        if name in found:
            parameter.data.copy_(found[name].view(parameter.shape))
        elif name.startswith("input_"):
            parameter.data.fill_(name.endswith("scale"))


def fine_grained_fp8(folder, model=model_of, is_fused=False, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    model().save_pretrained(folder, save_original_format=not is_fused)
    stored, floats = load_file(folder / WEIGHTS), load_file(folder / WEIGHTS)
    for name in [name for name in stored if name.removesuffix(".weight").endswith("_proj")]:
        stored |= (parts := Fp8Quantize(quantizer).convert({name: stored[name]}))
        if len(parts) > 1:  # it leaves a matrix alone that its blocks do not divide
            floats[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    label(folder, config.to_dict())
    return floats


def import_modelopt():
    if not hasattr(torch.jit, "script"):  # which ModelOpt uses at import, and recent versions of torch lack
        torch.jit.script = lambda function: function
    return importlib.import_module("modelopt.torch.quantization")


def by_modelopt(folder, recipe, config_in):
    """It describes the format in two files. Early versions wrote only one, so only `config_in` is kept."""
    mtq = import_modelopt()
    from modelopt.torch.export import export_hf_checkpoint

    model = model_of()
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, recipe), lambda each: each(torch.tensor([PROMPT])))
    export_hf_checkpoint(model, export_dir=folder)
    if config_in == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        label(folder, None)
    tensors = load_file(folder / WEIGHTS)
    for module, parts in take(tensors, "weight_scale"):
        codes, scale = parts["weight"], parts["weight_scale"]
        if codes.dtype == torch.uint8:
            tensor = mtq.qtensor.NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            weight = tensor.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
        else:
            weight = mtq.qtensor.FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1))
        tensors[f"{module}.weight"] = weight
    return tensors


def mxfp4(folder):
    """ModelOpt rounds the experts, and transformers widens them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantize = import_modelopt().qtensor.MXFP4QTensor.quantize
    sizes = MIXTURE | {"num_local_experts": 3, "intermediate_size": 256}  # so wide that two ranks slice each expert
    model_of("gpt_oss", sizes).save_pretrained(folder)
    stored, floats = load_file(folder / WEIGHTS), load_file(folder / WEIGHTS)
    for name in [name for name in stored if name.endswith("_proj")]:
        by_output = stored.pop(name).transpose(1, 2).contiguous()
        tensor, scales = quantize(by_output, 32)
        blocks, scales = tensor._quantized_data.unflatten(2, (-1, 16)), scales.view(*by_output.shape[:2], -1)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    label(folder, transformers.Mxfp4Config(["model.layers.*.self_attn", "lm_head"]).to_dict())
    return floats


def one_group(preset, model=model_of, **changes):
    return partial(by_compressed_tensors, groups=[(["Linear"], preset, changes)], model=model)


wide, gpt_2 = partial(model_of, sizes=WIDE), partial(model_of, "gpt2", GPT_2)
qwen, mixture = partial(model_of, "qwen2"), partial(model_of, "qwen3_moe", QWEN_MIXTURE)
gptq, awq = (partial(by_auto_round, format=format) for format in ("auto_gptq", "auto_awq"))
MIXED_GROUPS = [
    (["Embedding", "lm_head"], "W8A16", {"strategy": "channel", "group_size": None}),
    ([r"re:.*q_proj"], "FP8_DYNAMIC", {}),
    ([r"re:.*(gate|up)_proj"], "NVFP4A16", {}),
    ([r"re:.*down_proj"], "W8A16", {"strategy": "group", "group_size": 32}),  # with the shapes of the next group
    (["Linear"], "W4A16", {"group_size": 64}),
]
WRITERS = {
    "gptq-4-128": partial(gptq, model=wide, bits=4, group_size=128),
    "gptq-8-64-biases": partial(gptq, model=qwen, bits=8, group_size=64),
    "gptq-4-32-dynamic": partial(
        gptq, bits=4, group_size=32, layer_config={"v_proj": {"bits": 8}, "lm_head": {"bits": 4}}
    ),
    "gptq-4-rows-gpt2": partial(gptq, model=gpt_2, bits=4, group_size=-1),
    "gptq-4-32-experts": partial(gptq, model=mixture, bits=4, group_size=32),
    "gptq-4-64-asymmetric": partial(gptq_by_layers, bits=4, group_size=64, version="gptq"),
    "gptq-v2-4-32-asymmetric": partial(gptq_by_layers, bits=4, group_size=32, version="gptq_v2"),
    "gptq-v2-8-rows-asymmetric": partial(gptq_by_layers, bits=8, group_size=-1, version="gptq_v2"),
    "awq-64": partial(awq, model=qwen, bits=4, group_size=64, sym=False),
    "ct-w4a16": one_group("W4A16", wide),
    "ct-w4a16-asymmetric": one_group("W4A16_ASYM", group_size=64),
    "ct-w8a16": one_group("W8A16", group_size=32, strategy="group", symmetric=False),
    "ct-w8a8": one_group("W8A8"),
    "ct-w8a8-asymmetric": one_group("W8A8", symmetric=False),
    "ct-fp8-tensor": one_group("FP8"),
    "ct-fp8-channel": one_group("FP8_DYNAMIC"),
    "ct-fp8-block": one_group("FP8_BLOCK"),  # whose last blocks are not whole
    "ct-nvfp4": one_group("NVFP4"),
    "ct-mxfp4": one_group("MXFP4A16"),
    "ct-groups": partial(
        by_compressed_tensors,
        groups=MIXED_GROUPS,
        ignore=[r"re:.*0\.self_attn\.k_proj"],
        model=partial(qwen, SMALL | {"num_hidden_layers": 2}),
    ),
    "fp8-blocks": partial(fine_grained_fp8, model=partial(model_of, sizes=WIDE | {"intermediate_size": 256})),
    "fp8-tensor": partial(fine_grained_fp8, weight_block_size=None, activation_scheme="static"),
    "fp8-experts": partial(fine_grained_fp8, model=mixture, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "fp8-fused-experts": partial(fine_grained_fp8, model=mixture, is_fused=True, weight_block_size=(32, 32)),
    "modelopt-fp8": partial(by_modelopt, recipe="FP8_DEFAULT_CFG", config_in="hf_quant_config.json"),
    "modelopt-fp8-channel": partial(by_modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG", config_in="config.json"),
    "modelopt-nvfp4": partial(by_modelopt, recipe="NVFP4_DEFAULT_CFG", config_in="config.json"),
    "mxfp4": mxfp4,
}


def expected_of(folder, floats):
    """Returns the prompt with transformers' greedy continuation, and its log probs of every token at each position."""
    config = json.loads((folder / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps({k: v for k, v in config.items() if "quantiz" not in k}))
        save_file({name: x.float().contiguous() for name, x in floats.items()}, Path(scratch, WEIGHTS))
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            scratch, dtype=torch.float32, output_loading_info=True, **plain
        )
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    tokens = torch.tensor(PROMPT)
    for _ in range(NUM_NEW):
        log_probs = model(tokens[None]).logits[0].log_softmax(1)
        tokens = torch.cat([tokens, log_probs[-1:].argmax(1)])
    return {"prompt": tokens[: len(PROMPT)].clone(), "output": tokens[len(PROMPT) :].clone(), "log_probs": log_probs}


@torch.no_grad()
def main():
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(folder := HERE / name, ignore_errors=True)
        folder.mkdir()
        expected = expected_of(folder, WRITERS[name](folder))
        for path in folder.iterdir():
            if path.name not in KEPT:
                path.unlink()
        save_file(expected, folder / "expected.safetensors")
        print(f"Wrote {name}", flush=True)


if __name__ == "__main__":
    main()
