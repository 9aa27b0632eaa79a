"""Stores the matrices of any tiny model in each format of checkpoint.

The packages that people quantise with know few families. Their own files, in `tests/models/quantized`, show that these
layouts are read as they mean them. Each function here takes a matrix [outputs, inputs], and returns the floats that
it has been rounded to, with the tensors that stand for those.
"""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # of the outputs in a word


def gptq(weight):
    floats, codes, scales = _rounded(weight, torch.arange(16) - 8, _scales(weight, 32, 7).half())
    zeros = torch.full(scales.T.shape, 8 - 1)
    return floats, {"qweight": _words(codes).T, "qzeros": _words(zeros), "scales": scales.T}


def awq(weight):
    scales = _scales(weight, 32, 7).half()
    zeros = 7 + torch.arange(scales.numel()).view_as(scales) % 3
    floats, codes, _ = _rounded(weight, torch.arange(16) - zeros[..., None, None], scales)
    qweight, qzeros = (_words(each.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)) for each in (codes, zeros))
    return floats, {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def w4a16(weight):
    floats, codes, scales = _rounded(weight, torch.arange(16) - 8, _scales(weight, 32, 7).half().float())
    return floats, {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}


def fp8(weight):
    tiles = _scales(weight, 32, 448).unflatten(0, (-1, 8)).amax(1)
    scales = tiles.repeat_interleave(8, 0).repeat_interleave(32, 1)
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return codes.float() * scales, {"weight": codes, "weight_scale_inv": tiles}


def nvfp4(weight):
    factor = weight.abs().max() / (6 * 448)
    scales = (_scales(weight, 16, 6) / factor).to(torch.float8_e4m3fn)
    floats, codes, _ = _rounded(weight, E2M1, scales.float() * factor)
    return floats, {"weight": _bytes(codes), "weight_scale": scales, "weight_scale_2": factor}


def mxfp4(weight):
    exponents = _scales(weight, 32, 6).log2().ceil()
    floats, codes, _ = _rounded(weight, E2M1, exponents.exp2())
    return floats, {"weight_packed": _bytes(codes), "weight_scale": (exponents + 127).byte()}


def _scales(weight, group, top):
    return weight.unflatten(1, (-1, group)).abs().amax(2) / top


def _rounded(weight, levels, scales):
    choices = (levels * scales.float()[..., None, None]).expand(-1, -1, weight.shape[1] // scales.shape[1], -1)
    choices = choices.flatten(1, 2)  # [outputs, inputs, levels]
    codes = (choices - weight[..., None]).abs().argmin(2)
    return choices.gather(2, codes[..., None])[..., 0], codes, scales


def _bytes(codes):
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte().contiguous()


def _words(codes):
    return _bytes(codes).view(torch.int32)


def _compressed_tensors(format, **weights):
    groups = {"all": {"weights": {"num_bits": 4, "group_size": 32} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


# By format: its function, and the `quantization_config` that says so.
QUANTIZERS = {
    "GPTQ": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32}),
    "AWQ": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "compressed-tensors": (w4a16, _compressed_tensors("pack-quantized")),
    "FP8": (fp8, {"quant_method": "fp8", "weight_block_size": [8, 32]}),
    "NVFP4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "MXFP4": (mxfp4, _compressed_tensors("mxfp4-pack-quantized", type="float")),
}
