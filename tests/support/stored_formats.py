"""Random linear layers as each quantizer stores them, with their values, by arithmetic alone."""

import json

import torch
from safetensors.torch import save_file

from moefuse.checkpoints import Checkpoint

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(*schemes, **others):
    groups = {f"group_{n}": {"weights": scheme} for n, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


def words(fields, bits=4):
    """The fields along the last axis as one stream of bits, lowest first, cut into int32."""
    stream = (fields.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 32))
    unsigned = (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1)
    return (unsigned - (unsigned >= 2**31) * 2**32).int().contiguous()


def awq_words(fields):
    return words(fields.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2))


def _integers(rows, columns, bits, group_size, symmetric, shuffled):
    """Codes, zero points, scales, each column's group, and the values."""
    middle, group = 2 ** (bits - 1), torch.arange(columns) // group_size
    codes = torch.randint(2 * middle, (rows, columns))
    zeros = torch.randint(middle - 1, middle + 1, (rows, int(group[-1]) + 1))
    zeros = torch.full_like(zeros, middle) if symmetric else zeros
    scales = ((torch.rand(zeros.shape) + 0.5) / (0.6 * middle * columns**0.5)).half()
    group = group[torch.randperm(columns)] if shuffled else group
    return codes, zeros, scales, group.int(), (codes - zeros[:, group]) * scales[:, group].float()


def awq(rows, columns, group_size=32):
    codes, zeros, scales, _, values = _integers(rows, columns, 4, group_size, False, False)
    return {"qweight": awq_words(codes.T), "qzeros": awq_words(zeros.T), "scales": scales.T}, values


def gptq(rows, columns, group_size=32, *, bits=4, symmetric=False, shuffled=False, v2=False):
    codes, zeros, scales, group, values = _integers(
        rows, columns, bits, group_size, symmetric, shuffled
    )
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(not v2), bits)}
    return parts | {"scales": scales.T, "g_idx": group}, values


def packed(rows, columns, group_size=32, *, bits=4, symmetric=True, shuffled=False):
    """compressed-tensors' pack-quantized."""
    codes, zeros, scales, group, values = _integers(
        rows, columns, bits, group_size, symmetric, shuffled
    )
    parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
    parts["weight_shape"] = torch.tensor([rows, columns])
    if not symmetric:
        parts["weight_zero_point"] = words(zeros.T, bits).T
    return parts | ({"weight_g_idx": group} if shuffled else {}), values


def folded(rows, columns):
    """4-bit codes less their zero points, as symmetric 5-bit ones."""
    codes, zeros, scales, group, values = _integers(rows, columns, 4, 32, False, False)
    return {"weight_packed": words(codes - zeros[:, group] + 16, 5), "weight_scale": scales}, values


def int8(rows, columns):
    """compressed-tensors' int-quantized, with a scale for each row."""
    codes, _, scales, _, values = _integers(rows, columns, 8, columns, True, False)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def fp8(rows, columns, block=(128, 128), name="weight_scale_inv", exponents=False):
    codes = (torch.randn(rows, columns) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    row, column = torch.arange(rows)[:, None] // block[0], torch.arange(columns) // block[1]
    scales = (torch.rand(int(row[-1]) + 1, int(column[-1]) + 1) + 0.5) / (64 * columns**0.5)
    stored = scales
    if exponents:
        stored = torch.randint(115, 119, scales.shape, dtype=torch.uint8)
        scales = 2.0 ** (stored.float() - 127)
    return {"weight": codes, name: stored}, codes.float() * scales[row, column]


def _fp4_codes(rows, columns):
    codes = torch.randint(16, (rows, columns))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), FP4[codes]


def mxfp4(rows, columns, names=("weight_packed", "weight_scale")):
    pairs, levels = _fp4_codes(rows, columns)
    exponents = torch.randint(121, 124, (rows, columns // 32), dtype=torch.uint8)
    values = levels * 2.0 ** (exponents.repeat_interleave(32, 1).float() - 127)
    pairs = pairs.view(rows, -1, 16) if names[0] == "blocks" else pairs
    return {names[0]: pairs, names[1]: exponents}, values


def nvfp4(rows, columns, factor=1 / 2048, *, modelopt=False):
    pairs, levels = _fp4_codes(rows, columns)
    scales = (torch.rand(rows, columns // 16) * 64 + 32).to(torch.float8_e4m3fn)
    values = levels * scales.float().repeat_interleave(16, 1) * factor
    if modelopt:
        parts = {"weight": pairs, "weight_scale_2": torch.tensor(factor)}
    else:
        parts = {"weight_packed": pairs, "weight_global_scale": torch.tensor([1 / factor])}
    return parts | {"weight_scale": scales}, values


def floats(rows, columns):
    weight = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
    return {"weight": weight}, weight.float()


def named(module, parts, separator="."):
    return {f"{module}{separator}{part}": tensor.contiguous() for part, tensor in parts.items()}


def open_weights(folder, tensors, scheme):
    """Saves the tensors, and opens them as the loader does."""
    save_file({name: it.contiguous() for name, it in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return Checkpoint(folder, None).open_weights(str)
