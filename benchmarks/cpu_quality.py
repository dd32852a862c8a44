"""Granite's perplexity on WikiText-2 under each quantization scheme, over that in float32.

    python benchmarks/cpu_quality.py wiki.test.raw --schemes int4 int4-g128

As `llama-perplexity -c 512 --chunks 8` does, it takes 8 windows of 512 tokens and scores positions
257 to 511 of each. The float32 figure is stock transformers'.
"""

import argparse
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from cpu_support import GRANITE
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse
from moefuse import formats
from moefuse.backends.cpu import Native

WINDOW_TOKENS, FIRST_SCORED = 512, 257
CHARACTERS = 40_000


def windows_at(text: str, offset: int, count: int, tokenizer: Any) -> Tensor:
    ids = tokenizer(text[offset : offset + CHARACTERS], add_special_tokens=False).input_ids
    return torch.tensor(ids[: count * WINDOW_TOKENS]).view(count, 1, WINDOW_TOKENS)


@torch.inference_mode()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = []
    for ids in windows:
        logits = model(ids, logits_to_keep=WINDOW_TOKENS - FIRST_SCORED + 1).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, FIRST_SCORED:]))
    return torch.stack(losses).mean().exp().item()


def stock_perplexities(parts: list[Tensor]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    return [perplexity(model, windows) for windows in parts]


def round_plainly(weight: Tensor, scheme: formats.Scheme) -> formats.QuantizedWeight:
    """Each group on the 4-bit grid that just spans it."""
    groups = weight.float().unflatten(-1, (-1, scheme.group_size or weight.shape[-1]))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    steps = torch.maximum(-low, high) / 7 if scheme.symmetric else (high - low) / 15
    scales = steps.half().clamp(min=1e-7)
    zeros = torch.full_like(low, 8) if scheme.symmetric else (-low / scales).round().clamp(0, 15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).byte().flatten(-2)
    stored_zeros = None if scheme.symmetric else zeros[..., 0].byte()
    format = formats.Format("int4", scheme.group_size)
    return formats.assemble(format, codes, scales[..., 0], stored_zeros)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="the raw test split")
    parser.add_argument("--schemes", nargs="+", default=["int4"])
    parser.add_argument("--activations", nargs="+", default=["int8", "float"])
    parser.add_argument("--offsets", type=int, nargs="+", default=[0], help="in characters")
    parser.add_argument("--float32", type=float, nargs="+", help="its perplexities, if known")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--plain", action="store_true", help="round to 4 bits without a search")
    arguments = parser.parse_args()
    if arguments.plain:
        mock.patch.object(Native, "quantize", staticmethod(round_plainly)).start()
    text, tokenizer = arguments.text.read_text("utf-8"), AutoTokenizer.from_pretrained(GRANITE)
    parts = [windows_at(text, offset, arguments.windows, tokenizer) for offset in arguments.offsets]

    exact = arguments.float32 or stock_perplexities(parts)
    print(f"| Scheme | Activations | MB | {' | '.join(map(str, arguments.offsets))} |")
    print("| --- | --- " + "| ---: " * (1 + len(parts)) + "|")
    print(f"| float32's perplexity | | | {' | '.join(f'{each:.3f}' for each in exact)} |")
    for scheme in arguments.schemes:
        for activations in arguments.activations:
            model = moefuse.load(
                GRANITE, device="cpu", quantize=scheme, activation_dtype=activations
            )
            size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
            ratios = (
                perplexity(model, part) / base for part, base in zip(parts, exact, strict=True)
            )
            shown = " | ".join(f"{ratio:.3f}" for ratio in ratios)
            print(f"| `{scheme}` | {activations} | {size / 1e6:.0f} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
