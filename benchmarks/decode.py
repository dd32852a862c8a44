"""Decode speed of moefuse beside stock transformers in each dtype, both by `generate`.

python benchmarks/decode.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize int4
"""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer
from transformers.utils import logging

from moefuse.checkpoints import Checkpoint
from moefuse.cli.flags import use_device
from moefuse.hf.text import Codec
from moefuse.loading import Options, describe_kernels, load_checkpoint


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


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # the prompt's


def speed_of(model: Any, prompt: list[int], tokens: int) -> float:
    ids, clock = torch.tensor([prompt], device=model.device), Clock()
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return (tokens - 1) / (clock.times[-1] - clock.times[0])


def time_rounds(name: str, model: Any, prompt: list[int], tokens: int, rounds: int) -> list[float]:
    _, *speeds = (speed_of(model, prompt, tokens) for _ in range(1 + rounds))  # one warms up
    spread = f"{min(speeds):.1f} to {max(speeds):.1f}"
    print(f"{name:24}{statistics.median(speeds):7.1f} tokens/s ({spread})", flush=True)
    return speeds


def main() -> None:
    arguments = parse_arguments()
    logging.disable_progress_bar()
    device = use_device(arguments.device, arguments.threads)
    checkpoint = Checkpoint(arguments.model, None)
    prompt = Codec(checkpoint).encode_prompt(arguments.prompt)
    work = prompt, arguments.tokens, arguments.rounds

    model = load_checkpoint(checkpoint, Options(device=device, quantize=arguments.quantize))
    print(f"{describe_kernels(model)}, {torch.get_num_threads()} CPU threads")
    ours = statistics.median(time_rounds(f"moefuse {arguments.quantize}", model, *work))
    best = 0.0
    for dtype in arguments.stock_dtypes:
        del model  # one model in memory at a time
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
        for parameter in model.parameters():  # out of the mapped file, whose pages can be dropped
            parameter.data = parameter.data.clone()
        best = max(best, *time_rounds(f"transformers {dtype}", model, *work))
    print(f"moefuse's median is {ours / best:.2f}x transformers' best round")


if __name__ == "__main__":
    main()
