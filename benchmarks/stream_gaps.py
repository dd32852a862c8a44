"""The longest pause in one client's stream while `moefuse serve` reads another's long prompt.

python benchmarks/stream_gaps.py MODEL --quantize int4
"""

import argparse
import itertools
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.serving import server_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--input-len", type=int, default=4000)
    arguments, for_server = parser.parse_known_args()
    prompt = random.Random(0).choices(range(100, 1000), k=arguments.input_len)
    with (
        server_process(arguments.model, *for_server) as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        warnings.simplefilter("ignore", DeprecationWarning)  # the openai package, of completions
        ask = client.completions.create
        options = {"logprobs": 0, "stream": True, "extra_body": {"ignore_eos": True}}
        with ask(model=arguments.model, prompt="Once", max_tokens=4000, **options) as stream:
            next(stream)
            times = [time.perf_counter()]
            long = pool.submit(ask, model=arguments.model, prompt=prompt, max_tokens=1)
            while not long.done():
                next(stream)
                times.append(time.perf_counter())
            long.result()
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    print(f"The prompt took {sum(gaps):.1f} s; the longest of {len(gaps)} gaps, {max(gaps):.2f} s.")


if __name__ == "__main__":
    main()
