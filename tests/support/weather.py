"""A server whose tiny model has Qwen3's chat template, and says what a good one would."""

import contextlib
import json

from moefuse.runtime.requests import Limits
from tests.support.formats import family_tokenizer
from tests.support.serving import save_chat_model, scripted, serving

THOUGHT = "Let me see."
REPORT = {"city": "Paris", "celsius": 21}


def answer_to(prompt):
    """It calls get_weather for each city that is named, and then gives the result."""
    last, thought = prompt.rpartition("<|im_start|>user")[2], f"<think>\n{THOUGHT}\n</think>\n\n"
    if prompt.endswith("</think>\n\n"):
        thought = ""
    if "<tools>" in prompt and "<tool_response>" not in last:
        cities = (city for city in ("Paris", "Oslo") if city in last)
        calls = (json.dumps({"name": "get_weather", "arguments": {"city": c}}) for c in cities)
        return thought + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return thought + (json.dumps(REPORT) if "21" in last else "Who knows?")


@contextlib.contextmanager
def weather_server(folder):
    _, tokenizer = save_chat_model(folder, family_tokenizer("qwen3"))
    limits = Limits(kv_cache_memory_bytes=1 << 24)
    with serving(folder, limits, body_bytes=4 << 20) as server:
        server.script = lambda: scripted(tokenizer, answer_to)
        yield server
