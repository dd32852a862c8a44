"""Loads `moefuse serve` with guidellm, and sets its speed beside that of `moefuse generate`.

    python benchmarks/serving.py MODEL --clients 1 8 --rates 10 -- --quantize int4

What follows `--` goes to `moefuse serve` and `moefuse bench latency`. guidellm must be on the PATH.
With `--load-format dummy`, MODEL is a folder that needs only a config.json.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.clients import run_guidellm
from tests.support.serving import metric, server_process


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=4, help="requests for each client")
    parser.add_argument("--rates", type=float, nargs="*", default=[], help="requests a second")
    parser.add_argument("--seconds", type=int, default=30, help="of arrivals at each rate")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:cut])
    arguments.flags = sys.argv[cut + 1 :]
    return arguments


def show_generate(arguments: argparse.Namespace) -> None:
    lengths = "--input-len", arguments.input_len, "--output-len", arguments.output_len
    command = "-m", "moefuse", "bench", "latency", arguments.model, *lengths, "--json"
    command += "--num-iters", arguments.rounds, *arguments.flags
    output = subprocess.check_output([sys.executable, *map(str, command)])
    (row,) = json.loads(output)["rows"]
    first, gap, whole = (
        row[key]["p50"] for key in ("first_token_seconds", "output_token_seconds", "seconds")
    )
    print(
        f"generate: first token {1e3 * first:.1f} ms, between tokens {1e3 * gap:.2f} ms, "
        f"{arguments.output_len / whole:.1f} tokens/s (medians)",
        flush=True,
    )


def add_tokenizer(folder: Path) -> list[str]:
    """Gives words of one token each. It is byte-level BPE, which some families' classes assume."""
    config = json.loads((folder / "config.json").read_text())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    runs = ("".join(each) for n in range(1, 6) for each in product(ascii_lowercase, repeat=n))
    count = config.get("text_config", config)["vocab_size"] - len(alphabet)
    words = list(islice(runs, count))
    tokens = [f"Ġ{word}" for word in words]
    ids = {token: id for id, token in enumerate(alphabet + tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [(token[:-1], token[-1]) for token in tokens]))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return words


def random_words(folder: Path, words: list[str], count: int, arguments: argparse.Namespace) -> str:
    """Random tokens, as `bench latency` uses: guidellm's English would take several for a word."""
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(count):
            prompt = "".join(f" {word}" for word in random.choices(words, k=arguments.input_len))
            print(
                json.dumps({"prompt": prompt, "output_tokens_count": arguments.output_len}),
                file=file,
            )
    return f"kind=json_file,path={file.name}"


def show_load(label: str, metrics: dict, shared: float) -> None:
    def times(name: str) -> str:
        each = metrics[f"{name}_ms"]["successful"]
        mean, median, p99 = each["mean"], each["median"], each["percentiles"]["p99"]
        return f"{mean:.2f} ms (median {median:.2f}, p99 {p99:.2f})"

    totals = metrics["request_totals"]
    print(
        f"{label}: {totals['successful']} of {totals['total']} answered, "
        f"{metrics['requests_per_second']['successful']['mean']:.2f} requests/s, "
        f"{metrics['output_tokens_per_second']['successful']['mean']:.1f} tokens/s; "
        f"first token {times('time_to_first_token')}; "
        f"between tokens {times('inter_token_latency')}; "
        f"per output token {times('time_per_output_token')}; "
        f"{shared:.0f} prompt tokens came from the cache",
        flush=True,
    )


def main(arguments: argparse.Namespace, folder: Path) -> None:
    is_dummy, model = "dummy" in arguments.flags, arguments.model
    if is_dummy:
        shutil.copy(Path(model) / "config.json", folder)
        words = add_tokenizer(model := folder)
    loads = [(f"concurrent,streams={each}", each * arguments.rounds) for each in arguments.clients]
    loads += [(f"poisson,rate={each}", round(each * arguments.seconds)) for each in arguments.rates]
    lengths = f"prompt_tokens={arguments.input_len},output_tokens={arguments.output_len}"
    with server_process(model, *arguments.flags) as (_, url):
        # Each load has its own prompts, or the server would find them in its cache.
        for seed, (profile, count) in enumerate(loads):
            data = (
                random_words(folder, words, count, arguments)
                if is_dummy
                else f"kind=synthetic_text,{lengths}"
            )
            before = metric(url, "moefuse_prefix_cache_hit_tokens_total")
            metrics = run_guidellm(url, "/v1/completions", profile, count, data, seed=1000 * seed)
            show_load(
                profile, metrics, metric(url, "moefuse_prefix_cache_hit_tokens_total") - before
            )
    show_generate(arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(parse(), Path(scratch))
