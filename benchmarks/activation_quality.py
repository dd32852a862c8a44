"""Granite's perplexity with 8-bit weights, with and without 8-bit activations.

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

WEIGHTS = ("fp8-blocks", "fp8-rows", "int8-row-sym")


def to_fp8(weight: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    blocks = weight.float().unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scales = blocks.abs().amax((-1, -3), keepdim=True).clamp(min=1e-12) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), scales.squeeze((-1, -3))


def write_fp8_checkpoint(folder: Path, *, blocks: bool) -> None:
    config = json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_text("utf-8"))
    sizes = {"weight_block_size": [128, 128]} if blocks else {}
    config["quantization_config"] = {"quant_method": "fp8", **sizes}
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    tensors = {}
    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as stored:
        for name in stored.keys():  # noqa: SIM118
            weight = tensors[name] = stored.get_tensor(name)
            if name.endswith(("_proj.weight", "_linear.weight")):
                block = (128, 128) if blocks else (1, weight.shape[-1])
                tensors[name], tensors[f"{name}_scale"] = to_fp8(weight, *block)
    save_file(tensors, folder / "model.safetensors")


def measure(source: str | Path, quantize: str | None, activations: str, windows: Tensor) -> float:
    os.environ["MOEFUSE_BACKEND"] = "" if activations == "float" else "reference"
    backends.select.cache_clear()
    model = moefuse.load(source, device="cpu", quantize=quantize, activation_dtype=activations)
    return perplexity(model, windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="the raw test split")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    arguments = parser.parse_args()
    text, tokenizer = arguments.text.read_text("utf-8"), AutoTokenizer.from_pretrained(GRANITE)
    windows = windows_at(text, 0, tokenizer)
    print("| Weights | Float activations | 8-bit activations |\n| --- | ---: | ---: |")
    for weights in arguments.weights:
        element = weights.partition("-")[0]
        with tempfile.TemporaryDirectory() as folder:
            if element == "fp8":
                write_fp8_checkpoint(Path(folder), blocks=weights == "fp8-blocks")
            source = (folder, None) if element == "fp8" else (GRANITE, weights)
            floats, rounded = (measure(*source, each, windows) for each in ("float", element))
        print(f"| {weights} | {floats:.3f} | {rounded:.3f} |", flush=True)


if __name__ == "__main__":
    main()
