"""Each layout on disk, with a writer for it and the config that goes with it."""

from functools import partial

import torch

from tests.support import stored_formats as stored
from tests.support.stored_formats import AWQ, FP8, GPTQ, MODELOPT, compressed, words

SHAPE = 192, 320  # the last block of 128 is short both ways
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
INT8_ROWS = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
V2 = {"checkpoint_format": "gptq_v2"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}


def fp8_scaled(block, **options):
    return partial(stored.fp8, block=block, name="weight_scale", **options)


LAYOUTS = {
    "awq": (stored.awq, AWQ, "int4"),
    "awq-old-keys": (
        partial(stored.awq, group_size=128),
        {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"},
        "int4",
    ),
    **{
        f"gptq-{bits}-bits-{'symmetric' if symmetric else 'zeros'}-{'v2' if v2 else 'v1'}": (
            partial(stored.gptq, bits=bits, symmetric=symmetric, v2=v2),
            GPTQ | {"bits": bits, "sym": symmetric} | (V2 if v2 else {}),
            "int8" if bits == 8 else "int4",
        )
        for bits in (2, 3, 4, 8)
        for symmetric, v2 in ((True, False), (False, False), (False, True))
    },
    "gptq-rows": (partial(stored.gptq, group_size=320), GPTQ | {"group_size": -1}, "int4"),
    "gptq-override": (
        partial(stored.gptq, group_size=128, bits=8),
        GPTQ | {"dynamic": {"+:m": {"bits": 8, "group_size": 128}, "-:other": {}}},
        "int8",
    ),
    "gptq-act-order": (
        partial(stored.gptq, group_size=128, shuffled=True),
        GPTQ | {"group_size": 128, "desc_act": 1},
        "int4",
    ),
    "auto-round-gptq": (
        stored.gptq,
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        "int4",
    ),
    "auto-round-awq": (stored.awq, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "int4"),
    "auto-round-own": (
        partial(stored.gptq, v2=True),
        AUTO_ROUND | {"packing_format": "auto_round"},
        "int4",
    ),
    **{
        f"compressed-{bits}-bits-{'symmetric' if symmetric else 'zeros'}": (
            partial(stored.packed, bits=bits, symmetric=symmetric),
            compressed(INT4 | {"num_bits": bits, "symmetric": symmetric}),
            "int8" if bits == 8 else "int4",
        )
        for bits in (2, 3, 4, 8)
        for symmetric in (True, False)
    },
    "compressed-act-order": (
        partial(stored.packed, shuffled=True),
        compressed(INT4 | {"actorder": "group"}),
        "int4",
    ),
    "compressed-static-order": (stored.packed, compressed(INT4 | {"actorder": "static"}), "int4"),
    "compressed-weight-order": (stored.packed, compressed(INT4 | {"actorder": "weight"}), "int4"),
    "compressed-second-group": (
        partial(stored.packed, group_size=320, bits=8),
        compressed(INT4 | {"symmetric": False}, INT8_ROWS, format="mixed-precision"),
        "int8",
    ),
    "compressed-w8a8": (stored.int8, compressed(INT8_ROWS, format="int-quantized"), "int8"),
    "compressed-rotated": (
        stored.packed,
        compressed(
            INT4,
            transform_config={"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}},
        ),
        "int4",
    ),
    "compressed-fp8-tensor": (fp8_scaled(SHAPE), compressed(FLOAT8), "fp8"),
    "compressed-fp8-rows": (fp8_scaled((1, 320)), compressed(FLOAT8), "fp8"),
    "compressed-fp8-blocks": (
        fp8_scaled((64, 128)),
        compressed(FLOAT8 | {"strategy": "block", "block_structure": [64, 128]}),
        "fp8",
    ),
    "compressed-mxfp8": (
        fp8_scaled((1, 32), exponents=True),
        compressed(FLOAT8 | {"strategy": "group", "group_size": 32}),
        "fp8",
    ),
    "fp8-blocks": (stored.fp8, FP8 | {"fmt": "float8_e4m3fn"}, "fp8"),
    "fp8-exponents": (partial(stored.fp8, name="scale", exponents=True), FP8, "fp8"),
    "fp8-tensor": (fp8_scaled(SHAPE), {"quant_method": "FP8"}, "fp8"),
    "fp8-with-fp4-experts": (partial(stored.mxfp4, names=("weight", "scale")), FP8, "fp4"),
    "compressed-mxfp4": (stored.mxfp4, compressed(FLOAT4 | {"group_size": 32}), "fp4"),
    "compressed-nvfp4": (stored.nvfp4, compressed(FLOAT4 | {"group_size": 16}), "fp4"),
    "modelopt-nvfp4": (partial(stored.nvfp4, modelopt=True), MODELOPT, "fp4"),
    "modelopt-mixed": (
        fp8_scaled(SHAPE),
        {
            "producer": {"name": "modelopt"},
            "quantization": {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"m": {"quant_algo": "FP8"}},
            },
        },
        "fp8",
    ),
    "left-as-floats": (stored.floats, MODELOPT, "bfloat16"),
}


def constant(code, zeros, scales, pack=words):
    """GPTQ's or AWQ's tensors for 8 rows of one code, with a zero point for each group of 32."""
    codes = torch.full((32 * len(zeros), 8), code)
    return {
        "qweight": words(codes.T).T if pack is words else pack(codes),
        "qzeros": pack(torch.tensor(zeros)[:, None].expand(-1, 8)),
        "scales": torch.tensor(scales).half()[:, None].expand(-1, 8),
    }
