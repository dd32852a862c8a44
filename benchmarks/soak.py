"""Many clients against `moefuse serve`, a tenth of whom hang up or send bad requests.

    python benchmarks/soak.py MODEL --quantize int4

Fails unless every request is answered or clearly refused, and the server ends up idle.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from pathlib import Path

import openai

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.serving import metric, server_process, wait_until

TOPICS = "rain", "prime numbers", "bread", "the moon", "chess", "Tokyo", "whales", "glass"
FAULTS = (
    {"max_tokens": 10**9},
    {"temperature": -1},
    {"model": "another"},
    {"messages": [{"role": "user", "content": "a" * (5 << 20)}]},
    {"messages": [{"role": "user", "content": "too long " * 100_000}]},
    {"response_format": {"type": "json_object"}},
)


def question() -> dict:
    text = f"{random.randrange(10**6)}. Tell me about {random.choice(TOPICS)}."
    return {
        "model": "soak",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": random.randint(4, 48),
        "temperature": random.choice([0, 0.8]),
        "top_p": random.choice([1, 0.9]),
        "presence_penalty": random.choice([0, 0.5]),
        "logprobs": random.random() < 0.2,
    }


async def behave(client: openai.AsyncOpenAI) -> str:
    if random.random() < 0.5:
        last = await client.chat.completions.create(**question())
    else:
        *_, last = [
            chunk async for chunk in await client.chat.completions.create(**question(), stream=True)
        ]
    assert last.choices[0].finish_reason in ("stop", "length")
    return "answered"


async def misbehave(client: openai.AsyncOpenAI) -> str:
    await asyncio.sleep(random.uniform(0, 10))  # or they would send most of the requests
    if random.random() < 0.5:
        try:
            await client.chat.completions.create(**question() | random.choice(FAULTS))
        except openai.APIStatusError as error:
            assert error.status_code < 500 and error.body["message"]
            return f"refused with {error.status_code}"
        raise AssertionError("a bad request was answered")
    endless = question() | {"max_tokens": 2000, "stream": random.random() < 0.5}
    try:
        async with asyncio.timeout(random.uniform(0, 10)):
            answer = await client.chat.completions.create(
                **endless, extra_body={"ignore_eos": True}
            )
            if endless["stream"]:
                async with answer:
                    async for _ in answer:
                        pass
    except TimeoutError:
        return "hung up"
    return "answered"


async def soak(url: str, clients: int, seconds: int) -> None:
    outcomes: Counter[str] = Counter()
    start = time.monotonic()

    async def keep_asking(number: int) -> None:
        while time.monotonic() < start + seconds:
            outcome = await (behave if number % 10 else misbehave)(client)
            outcomes[outcome] += 1

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        asking = asyncio.gather(*map(keep_asking, range(clients)))
        while not asking.done():
            await asyncio.wait([asking], timeout=seconds / 10)
            memory = await asyncio.to_thread(metric, url, "process_resident_memory_bytes")
            print(
                f"{time.monotonic() - start:4.0f} s {memory / 1e6:6.0f} MB {dict(outcomes)}",
                flush=True,
            )
        await asking


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=int, default=300)
    arguments, flags = parser.parse_known_args()
    with server_process(arguments.model, "--served-model-name", "soak", *flags) as (_, url):
        asyncio.run(soak(url, arguments.clients, arguments.seconds))
        held = "moefuse_num_requests_running", "moefuse_num_requests_waiting"
        wait_until(lambda: not any(metric(url, name) for name in held))
        print("The server is idle.")
