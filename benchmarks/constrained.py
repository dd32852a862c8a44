"""How fast `moefuse serve` decodes under a JSON schema, and beside a request that has one.

    python benchmarks/constrained.py MODEL --quantize int4

Rounds alternate, so that a busy machine slows both sides of a ratio.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.serving import server_process

TOKENS = 96
FIELDS = {"name": "string", "founded": "integer", "is_capital": "boolean", "sight": "string"}
CITY = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
SCHEMA = {"name": "cities", "schema": {"type": "array", "items": CITY, "minItems": 20}}
FREE = {"extra_body": {"ignore_eos": True}}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}


def speed(client: openai.OpenAI, options: dict) -> float:
    """Tokens per second, from the first on."""
    question = [{"role": "user", "content": "List twenty cities in JSON."}]
    stream = client.chat.completions.create(
        model="timed", messages=question, max_tokens=TOKENS, temperature=1, stream=True, **options
    )
    arrivals = [(time.perf_counter(), chunk.choices[0].finish_reason) for chunk in stream]
    assert arrivals[-1][1] == "length"
    return (TOKENS - 1) / (arrivals[-1][0] - arrivals[0][0])


def compare(client: openai.OpenAI, rounds: int) -> None:
    def beside(other: dict) -> float:
        with ThreadPoolExecutor(1) as pool:
            company = pool.submit(speed, client, other)
            own = speed(client, FREE)
            company.result()
        return own

    speed(client, CONSTRAINED)
    for label, measure in (
        ("alone", lambda each: speed(client, each)),
        ("a free one beside", beside),
    ):
        pairs = [(measure(FREE), measure(CONSTRAINED)) for _ in range(rounds)]
        free, held = map(statistics.median, zip(*pairs, strict=True))
        ratios = sorted(second / first for first, second in pairs)
        print(
            f"{label}: {free:.1f} tokens/s free, {held:.1f} constrained; median ratio "
            f"{statistics.median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    arguments, flags = parser.parse_known_args()
    with server_process(arguments.model, "--served-model-name", "timed", *flags) as (_, url):
        compare(openai.OpenAI(base_url=f"{url}/v1", api_key="none"), arguments.rounds)
