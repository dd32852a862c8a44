"""Each family's share of the floor on a CPU, beside Qwen3-30B's in alternating rounds.

    python benchmarks/cpu_families.py [NAME...]

The models of benchmarks/configs are cut to a few layers and a small vocabulary, and get random
weights in the `int4` recipe. The timing and the floor are those of `moefuse bench latency`.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from moefuse.bench.latency import measure_latency
from moefuse.bench.machine import Machine, measure_machine
from moefuse.checkpoints import Checkpoint
from moefuse.hf.planning import lone_engine
from moefuse.loading import load_checkpoint
from moefuse.loading.options import Options

BASELINE = "qwen3-30b-a3b"
# Whole periods of each family's pattern of layers.
LAYERS = {"qwen3.5-35b-a3b": 8, "gpt-oss-20b": 6, "glm-4.7-flash": 6, "gemma-4-26b-a4b": 6}
VOCABULARY, SHORT, LONG, ANSWER = 16384, 64, 2048, 48
COLUMNS = "decode after 64", "after 2048", "prompt of 2048"

Round = list[tuple[float, float]]  # for each column, the seconds and their floor


def cut_model(name: str, layers: int, machine: Machine) -> Callable[[], Round]:
    config = json.loads((Path(__file__).parent / "configs" / name / "config.json").read_bytes())
    text = config.get("text_config", config)
    text |= {key: text[key][:layers] for key in ("layer_types", "mlp_layer_types") if key in text}
    text |= {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = Options(device="cpu", quantize="int4")
        model = load_checkpoint(Checkpoint(folder, None), options, random_weights=True)
    engine = lone_engine(model, LONG + ANSWER, LONG + ANSWER)

    def one_round() -> Round:
        short, long = (
            measure_latency(model, engine, (tokens, ANSWER), machine, warm_ups=0, runs=1)
            for tokens in (SHORT, LONG)
        )
        cells = (short, "output_token"), (long, "output_token"), (long, "first_token")
        return [(row[f"{key}_seconds"]["p50"], row[f"{key}_floor_seconds"]) for row, key in cells]

    return one_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LAYERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    machine = measure_machine(torch.device("cpu"))
    print(machine)
    for name in arguments.names:
        models = [cut_model(each, LAYERS[name], machine) for each in (BASELINE, name)]
        rounds = [[run() for run in models] for _ in range(arguments.rounds)]
        for column, title in enumerate(COLUMNS):
            shares = [[each[column][1] / each[column][0] for each in pair] for pair in rounds]
            seconds = statistics.median(pair[1][column][0] for pair in rounds)
            base, own = (statistics.median(each) for each in zip(*shares, strict=True))
            ratio = statistics.median(second / first for first, second in shares)
            print(
                f"{name:16} {title:16} {seconds * 1e3:8.1f} ms  {own:4.0%} of its floor, "
                f"{BASELINE} {base:4.0%}: {ratio:.2f}"
            )
        del models


if __name__ == "__main__":
    main()
