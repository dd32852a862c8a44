"""Many clients against `moefuse serve`, a tenth of whom hang up or send bad requests.

    python benchmarks/soak.py MODEL --quantize int4

A third of the good requests ask for JSON or a tool call, through any of the three APIs. Fails
unless every request is answered or clearly refused, every such answer fits its schema, and the
server ends up idle.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema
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
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
    {"tool_choice": "required"},
)
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"enum": [*TOPICS]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["topic", "stars"],
    "additionalProperties": False,
}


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


async def ask_for_json(client: openai.AsyncOpenAI) -> str:
    asked, way = question() | {"max_tokens": 100}, random.choice(["JSON", "responses", "messages"])
    if way == "JSON":
        format = {"type": "json_schema", "json_schema": {"name": "rating", "schema": SCHEMA}}
        reply = await client.chat.completions.create(**asked, response_format=format)
        answer = json.loads(reply.choices[0].message.content)
    elif way == "responses":
        tool = {"type": "function", "name": "rate"}
        options = {"tools": [tool | {"parameters": SCHEMA}], "tool_choice": tool, "stream": True}
        stream = await client.responses.create(model="soak", input=asked["messages"], **options)
        *_, last = [event async for event in stream]
        answer = json.loads(last.response.output[-1].arguments)
    else:
        body = {name: asked[name] for name in ("messages", "max_tokens", "temperature")}
        body["tools"] = [{"name": "rate", "input_schema": SCHEMA}]
        body["tool_choice"] = {"type": "tool", "name": "rate"}
        answer = (await client.post("/messages", body=body, cast_to=object))["content"][-1]["input"]
    jsonschema.validate(answer, SCHEMA)
    return "valid JSON" if way == "JSON" else "valid call"


async def behave(client: openai.AsyncOpenAI) -> str:
    if random.random() < 1 / 3:
        return await ask_for_json(client)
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
