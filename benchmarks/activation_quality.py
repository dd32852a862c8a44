"""Granite's perplexity with quantized weights, with and without 8-bit activations.

    python benchmarks/activation_quality.py wiki.test.raw

It runs on a CPU, with the reference backend's rounding and the windows of cpu_quality.py.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from cpu_quality import perplexity, windows_at
from cpu_support import GRANITE
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer

import moefuse
from moefuse import backends

# The 8-bit activations that each kind of weights can meet.
WEIGHTS = {
    "fp8-blocks": ("fp8",),
    "fp8-rows": ("fp8",),
    "int8-row-sym": ("int8",),
    "int4-g128": ("fp8", "int8"),
    "mxfp4": ("fp8",),
}
ACTIVATIONS = "float", "fp8", "int8"
WINDOWS = 8


def to_fp8(weight: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    blocks = weight.float().unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scales = blocks.abs().amax((-1, -3), keepdim=True).clamp(min=1e-12) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), scales.squeeze((-1, -3))


def to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the least power of two that clips nothing."""
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-100)
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(groups.abs() / exponents.exp2(), midpoints).byte() + 8 * (groups < 0)
    pairs = codes.byte().view(*weight.shape[:-1], -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4, (exponents[..., 0] + 127).byte()


ROUNDERS = {
    "fp8-blocks": lambda weight: to_fp8(weight, 128, 128),
    "fp8-rows": lambda weight: to_fp8(weight, 1, weight.shape[-1]),
    "mxfp4": to_mxfp4,
}


def write_checkpoint(folder: Path, weights: str) -> None:
    config = json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_text("utf-8"))
    sizes = {"weight_block_size": [128, 128]} if weights == "fp8-blocks" else {}
    config["quantization_config"] = {"quant_method": "fp8", **sizes}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    tensors = {}
    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as stored:
        for name in stored.keys():  # noqa: SIM118
            weight = tensors[name] = stored.get_tensor(name)
            if name.endswith(("_proj.weight", "_linear.weight")):
                tensors[name], tensors[f"{name}_scale"] = ROUNDERS[weights](weight)
    save_file(tensors, folder / "model.safetensors")


def measure(source: str | Path, quantize: str | None, activations: str, windows: Tensor) -> float:
    os.environ["MOEFUSE_BACKEND"] = "" if activations == "float" else "reference"
    backends.select.cache_clear()
    model = moefuse.load(source, device="cpu", quantize=quantize, activation_dtype=activations)
    return perplexity(model, windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="the raw test split")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    arguments = parser.parse_args()
    text, tokenizer = arguments.text.read_text("utf-8"), AutoTokenizer.from_pretrained(GRANITE)
    windows = windows_at(text, 0, WINDOWS, tokenizer)
    print("| Weights | Float activations | FP8 | int8 |\n| --- | ---: | ---: | ---: |")
    for weights in arguments.weights:
        with tempfile.TemporaryDirectory() as folder:
            if weights in ROUNDERS:
                write_checkpoint(Path(folder), weights)
            source = (folder, None) if weights in ROUNDERS else (GRANITE, weights)
            found = {each: measure(*source, each, windows) for each in ("float", *WEIGHTS[weights])}
        cells = (f"{found[each]:.3f}" if each in found else "" for each in ACTIVATIONS)
        print(f"| {weights} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
