"""Run a random checkpoint in vLLM on a GPU, with and without `--quantization moefuse`.

    python benchmarks/in_vllm.py benchmarks/configs/qwen3-30b-a3b --format awq
    python benchmarks/in_vllm.py benchmarks/configs/qwen3-30b-a3b --format fp8

vLLM compiles the model and records CUDA graphs, as it does by default. Each engine's answers are
compared with float32 on the CPU, and nothing is reported if those with the flag are wrong.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import full_checkpoint
import torch
from torch import Tensor, nn

import moefuse
from moefuse.bench import timing

TOKENS = 1, 64, 4096
VOCABULARY = 16384  # a whole one would take most of the time of a few layers
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 5, 32, 16  # vLLM pads five sequences to eight
CANDIDATES = 20
# The engine stays in this process, where its layers can be called. It sends no usage report.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}

Timer = Callable[[], float]  # gives microseconds


@dataclass(frozen=True)
class Answers:
    tokens: list[list[int]]
    scores: list[list[dict[int, float]]]  # each step's likeliest tokens, with their logprobs


def write(config_folder: str, folder: Path, format: str, layers: int) -> None:
    file = folder / "config.json"
    small = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
    file.write_text(json.dumps(json.loads(Path(config_folder, file.name).read_text()) | small))
    torch.manual_seed(0)
    full_checkpoint.write(str(folder), folder, format, layers)
    if format == "fp8":  # as the published checkpoints say, and vLLM requires
        config = json.loads(file.read_text())
        floats = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
        config["quantization_config"].update(
            activation_scheme="dynamic", modules_to_not_convert=floats
        )
        file.write_text(json.dumps(config))


def start(folder: Path, options: dict[str, Any]) -> Any:
    os.environ.update(ENVIRONMENT)
    from vllm import LLM

    settings = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(TOKENS) + NEW_TOKENS,
        "max_num_batched_tokens": max(TOKENS),
        "max_num_seqs": 64,
        "kv_cache_memory_bytes": 1 << 30,
        "gpu_memory_utilization": 0.05,  # only a check, once the cache's size is given
    }
    return LLM(str(folder), **settings | options)


def prompts(count: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (count, length), generator=generator).tolist()


def generate(llm: Any, ids: list[list[int]], count: int, logprobs: int | None = None) -> list[Any]:
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=logprobs, detokenize=False
    )
    requests = [{"prompt_token_ids": each} for each in ids]
    return [each.outputs[0] for each in llm.generate(requests, greedy, use_tqdm=False)]


def answer(llm: Any) -> Answers:
    outputs = generate(llm, prompts(PROMPTS, PROMPT_TOKENS), NEW_TOKENS, CANDIDATES)
    scores = [
        [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
        for output in outputs
    ]
    return Answers([list(output.token_ids) for output in outputs], scores)


def layer_timer(llm: Any, tokens: int) -> Timer:
    """vLLM's MoE block with its router, in a CUDA graph. The layers take turns, to stay cold."""
    from vllm.forward_context import set_forward_context
    from vllm.v1.worker.workspace import unlock_workspace

    unlock_workspace()  # Marlin takes scratch for each stream, and the graph has its own
    (blocks,) = llm.apply_model(lambda model: [layer.mlp for layer in model.model.layers])
    config, count = llm.llm_engine.vllm_config, max(len(blocks), min(32, 2048 // tokens))
    torch.manual_seed(0)
    shape = count, tokens, config.model_config.get_hidden_size()
    inputs = torch.randn(shape, dtype=config.model_config.dtype, device="cuda")
    is_padding = torch.zeros(tokens, dtype=torch.bool, device="cuda")  # vLLM always passes one

    def run(block: nn.Module, x: Tensor) -> Tensor:
        with set_forward_context(None, config, num_tokens=tokens, is_padding=is_padding):
            return block(x)

    calls = [functools.partial(run, blocks[at % len(blocks)], x) for at, x in enumerate(inputs)]
    with torch.inference_mode():
        series = timing.GpuSeries(calls)
    return lambda held=calls: statistics.median(series.microseconds())  # the graph reads `inputs`


def step_timer(llm: Any, tokens: int) -> Timer:
    """A step of the engine by the clock: a token for each of a few sequences, or one prompt."""

    def seconds(ids: list[list[int]], count: int) -> float:
        begin = time.perf_counter()
        generate(llm, ids, count)
        return time.perf_counter() - begin

    def once() -> float:
        if tokens > llm.llm_engine.vllm_config.scheduler_config.max_num_seqs:
            return seconds(long, 1)
        return (seconds(short, 65) - seconds(short, 1)) / 64

    long, short = prompts(1, tokens), prompts(tokens, 16)
    once()
    return lambda: 1e6 * statistics.median(once() for _ in range(3))


def timers(llm: Any) -> dict[str, Timer]:
    kinds = {"MoE layer": layer_timer, "step": step_timer}
    return {f"{kind}, {n} tokens": make(llm, n) for kind, make in kinds.items() for n in TOKENS}


def measure(folder: Path, options: dict[str, Any]) -> tuple[Answers, dict[str, float]]:
    llm = start(folder, options)
    return answer(llm), {name: timer() for name, timer in timers(llm).items()}


def judge(exact: Any, answers: Answers) -> tuple[float, int]:
    """The median step's error in logprobs, and how many tokens `exact` would have chosen too.

    The median, since rounding turns a few choices of experts.
    """
    tokens = torch.tensor(answers.tokens)
    ids = torch.cat([torch.tensor(prompts(PROMPTS, PROMPT_TOKENS)), tokens[:, :-1]], 1)
    expected = exact(ids).logits[:, -NEW_TOKENS:].log_softmax(-1)
    errors = [
        (row[list(step)] - torch.tensor(list(step.values()))).square().mean().sqrt()
        for rows, steps in zip(expected, answers.scores, strict=True)
        for row, step in zip(rows, steps, strict=True)
    ]
    return torch.stack(errors).median().item(), int((expected.argmax(-1) == tokens).sum())


def report(folder: Path, results: dict[str, tuple[Answers, dict[str, float]]]) -> None:
    """`results` has the engines without the flag, and last the one with it."""
    exact = moefuse.load(folder, device="cpu", dtype=torch.float32, activation_dtype="float")
    verdicts = [judge(exact, answers) for answers, _ in results.values()]
    *theirs, ours = (error for error, _ in verdicts)
    if not ours < 2 * min(theirs):
        sys.exit(f"Wrong answers: logprobs are off by {ours:.3g}, and by {min(theirs):.3g} in vLLM")
    flagged, _ = list(results.values())[-1]
    for (name, (answers, times)), (error, same) in zip(results.items(), verdicts, strict=True):
        alike = sum(a == b for a, b in zip(answers.tokens, flagged.tokens, strict=True))
        print(f"{name}\n  error in logprobs: {error:.4f}")
        print(f"  tokens that float32 chooses too: {same} of {PROMPTS * NEW_TOKENS}")
        print(f"  whole answers that are the flag's: {alike} of {PROMPTS}")
        for what, microseconds in times.items():
            print(f"  {what}: {microseconds:.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="a folder with the config.json of a Qwen3-MoE")
    parser.add_argument("--format", choices=("awq", "fp8"), default="awq")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument(
        "--moe-backend", nargs="+", default=["auto"], help="vLLM's own kernels, such as marlin"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="JSON, for each vllm.LLM")
    arguments = parser.parse_args()
    engines = {f"vLLM, {name}": {"moe_backend": name} for name in arguments.moe_backend}
    engines["With the flag"] = {"quantization": "moefuse"}
    with tempfile.TemporaryDirectory() as name:
        write(arguments.config, folder := Path(name), arguments.format, arguments.layers)
        results, context = {}, multiprocessing.get_context("spawn")
        for engine, options in engines.items():
            with ProcessPoolExecutor(1, context) as process:
                results[engine] = process.submit(
                    measure, folder, options | arguments.options
                ).result()
        report(folder, results)


if __name__ == "__main__":
    main()
