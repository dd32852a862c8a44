"""Decode speed of moefuse beside stock transformers in each dtype, in one run.

    python benchmarks/decode.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize int4

The contenders take turns, so that a busy machine slows them alike.
"""

import argparse
import statistics
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from moefuse import engines
from moefuse.checkpoints import Checkpoint
from moefuse.cli.flags import use_device


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="an unquantized model: a folder or a hub id")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--stock-dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = use_device(arguments.device, arguments.threads)
    checkpoint = Checkpoint(arguments.model, None)
    prompt = engines.encode_prompt(engines.load_tokenizer(checkpoint), arguments.prompt)
    options = engines.Options(device=device, quantize=arguments.quantize)
    ours = engines.load_checkpoint(checkpoint, options)
    label = f"moefuse {arguments.quantize}"
    contenders = {label: engines.Completer(ours, len(prompt) + arguments.tokens)}
    for dtype in arguments.stock_dtypes:
        stock: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        contenders[f"transformers {dtype}"] = engines.Completer(stock.to(device), None)

    speeds: dict[str, list[Any]] = {name: [] for name in contenders}
    for count in (4, *[arguments.tokens] * arguments.rounds):  # the first round warms up
        for name, completer in contenders.items():
            speeds[name].append(completer.complete(prompt, count, to_limit=True).tokens_per_second)

    print(f"{engines.describe_kernels(ours)}, {torch.get_num_threads()} CPU threads")
    medians = {name: statistics.median(rounds[1:]) for name, rounds in speeds.items()}
    for name, (_, *rounds) in speeds.items():
        print(f"{name:24}{medians[name]:7.1f} tokens/s ({min(rounds):.1f} to {max(rounds):.1f})")
    print(f"{medians.pop(label) / max(medians.values()):.2f}x the best of transformers")


if __name__ == "__main__":
    main()
