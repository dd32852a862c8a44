"""A layer's experts under each spelling on disk, and models whose formats are mixed."""

from functools import partial

import torch

from moefuse import formats
from tests.support import stored_formats as stored
from tests.support.checkpoint_files import change_config, change_tensors
from tests.support.models import save_random_model
from tests.support.stored_formats import GPTQ, compressed, named, open_weights

COUNT = 4
IDS = torch.arange(3, 93, 3).view(2, 15)


def read_experts(folder, tensors, scheme, shape):
    """Gate, up and down of the last three experts, and the biases."""
    weights = open_weights(folder, tensors, scheme)
    experts = weights.experts("experts", shape, torch.device("cpu"))
    projections = experts.read(slice(1, COUNT))
    experts.read(slice(0, 1))
    weights.check_all_read([])
    return [formats.dequantize(each) for each in projections], experts.biases


def separate(*names):
    return lambda *stacks: {
        f"experts.{expert}.{name}.weight": stack[expert].clone()
        for name, stack in zip(names, stacks, strict=True)
        for expert in range(COUNT)
    }


def stacked(first, second, turn=lambda stack: stack):
    return lambda gate, up, down: {
        f"experts.{first}": turn(torch.cat([gate, up], 1)),
        f"experts.{second}": turn(down),
    }


SPELLINGS = {
    "gate_proj": separate("gate_proj", "up_proj", "down_proj"),
    "w1": separate("w1", "w3", "w2"),
    "joined": lambda gate, up, down: separate("gate_up_proj", "down_proj")(
        torch.cat([gate, up], 1), down
    ),
    "stacked": stacked("gate_up_proj", "down_proj"),
    "stacked-modules": stacked("gate_up_proj.weight", "down_proj.weight"),
    "transposed": stacked("gate_up_proj", "down_proj", lambda stack: stack.mT),
    "w13": stacked("w13_weight", "w2_weight"),
    "three-stacks": lambda *stacks: named(
        "experts", dict(zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True))
    ),
}


def random_stacks(hidden, width):
    return [torch.randn(COUNT, *size) for size in ((width, hidden),) * 2 + ((hidden, width),)]


def stack_of(write, rows, columns):
    parts, values = zip(*(write(rows, columns) for _ in range(COUNT)), strict=True)
    tensors = {part: torch.stack([each[part] for each in parts]) for part in parts[0]}
    return tensors, torch.stack(values)


def quantize_model(*arguments):
    """The same as `quantized_twin`, but gives its logits."""
    return quantized_twin(*arguments)(IDS).logits


def quantized_twin(folder, family, scheme, writer_for, rename=str, **changes):
    """Stores each matrix that `writer_for` has a writer for, and returns the stock twin."""
    stock = save_random_model(folder, family, **changes)

    def replace(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
            if write := writer_for(module := name.removesuffix(".weight")):
                parts, tensors[name] = write(*tensors[name].shape)
                tensors[name] = tensors[name].contiguous()
                packed[module] = parts

    def pack(tensors):
        for module, parts in packed.items():
            del tensors[f"{module}.weight"]
            tensors.update(named(module, parts))
        tensors.update({rename(name): tensors.pop(name) for name in list(tensors)})

    packed = {}
    change_tensors(folder, replace)
    twin = type(stock).from_pretrained(folder, experts_implementation="eager", use_kernels=False)
    change_tensors(folder, pack)
    change_config(folder, lambda config: config.update(quantization_config=scheme))
    return twin.requires_grad_(False)


def where(*rules):
    return lambda module: next((write for part, write in rules if part in module), None)


shuffled = partial(stored.gptq, shuffled=True)
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": True}
# The family, the config, the writer of each module, and formats that the model must then hold.
MIXTURES = {
    "by-layer": (
        "mixtral",
        stored.AWQ | {"modules_to_not_convert": ["model.layers.0."]},
        where(("moe.gate", None), ("layers.1.", stored.awq)),
        ["float32", "int4"],
    ),
    "skip-list-that-matches-too-much": (
        "qwen3_moe",
        stored.AWQ | {"modules_to_not_convert": ["gate", "mlp.gate"]},
        where(("_proj", stored.awq)),
        ["int4"],
    ),
    "targets-with-other-names": (
        "mixtral",
        compressed(INT4)
        | {"config_groups": {"only": {"targets": ["re:.*gate_proj"], "weights": INT4}}},
        where((".w1", stored.packed)),
        ["int4", "float32"],
    ),
    "an-order-for-each-matrix-and-the-router": (
        "mixtral",
        GPTQ | {"desc_act": True},
        where(("layers.", shuffled)),
        ["int4"],
    ),
    "one-float-expert": (
        "mixtral",
        GPTQ,
        where(("experts.2.", stored.floats), ("experts.", stored.gptq)),
        ["int4", "bfloat16"],
    ),
    "by-projection-and-expert": (
        "mixtral",
        GPTQ,
        where(
            ("experts.1.w3", partial(stored.gptq, bits=8)),
            (".w2", partial(stored.gptq, group_size=64, bits=3)),
            ("experts.", stored.gptq),
        ),
        ["int4", "int8"],
    ),
    "a-global-scale-for-each-projection": (
        "mixtral",
        compressed({"type": "float", "num_bits": 4}, {"type": "float", "num_bits": 8}),
        where(
            (".w1", partial(stored.nvfp4, factor=0.001)),
            (".w3", partial(stored.nvfp4, factor=0.0001)),
            (".w2", stored.mxfp4),
            ("attn", partial(stored.fp8, block=(1, 4096), name="weight_scale")),
        ),
        ["NVFP4", "MXFP4", "fp8"],
    ),
}
