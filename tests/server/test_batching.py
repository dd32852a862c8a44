"""Several HTTP clients at once, on this machine's fastest device."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Limits
from moefuse.server.jobs import JobMaker
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.engines import TOLERANCE
from tests.support.serving import save_chat_model, serving

pytestmark = gpu_if_any

LIMITS = Limits(max_model_len=400, max_num_seqs=4, max_num_batched_tokens=48)
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}, "ripe": {"type": "boolean"}},
    "required": ["size", "ripe"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gemma4_text"])
def test_scored_prompts_and_constrained_answers_share_steps(tmp_path, family):
    stock, _ = save_chat_model(tmp_path, family=family)
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (130, 7, 61)]
    bodies = [{"prompt": each, "echo": True, "logprobs": 1, "max_tokens": 1} for each in prompts]
    shape = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
    chat = {"messages": [{"role": "user", "content": "Well?"}], "response_format": shape}
    place = {"device": "cuda", "dtype": "float16"} if ON_GPU else {}
    with serving(tmp_path, LIMITS, **place) as served, ThreadPoolExecutor(6) as pool:

        def ask(path, body):
            answer = served.http.post(f"/v1/{path}", json={"model": "tiny", **body})
            return answer.raise_for_status().json()["choices"][0]

        chats = [pool.submit(ask, "chat/completions", chat | {"seed": seed}) for seed in range(3)]
        scored = list(pool.map(ask, ["completions"] * 3, bodies))
        for each in chats:
            jsonschema.validate(json.loads(each.result()["message"]["content"]), SCHEMA)
    errors = []
    for prompt, choice in zip(prompts, scored, strict=True):
        ids = torch.tensor(prompt)
        expected = stock(ids[None], use_cache=False).logits[0, :-1].log_softmax(1)
        given = torch.tensor(choice["logprobs"]["token_logprobs"][1 : len(ids)])
        errors.append((given - expected.gather(1, ids[1:, None])[:, 0]).abs())
    # In 16 bits, a rounding tie between two experts sends the odd token elsewhere.
    assert torch.cat(errors).quantile(0.9 if ON_GPU else 1) < TOLERANCE


def test_the_engine_hears_of_a_prompt_while_it_is_tokenized(tmp_path, monkeypatch):
    save_chat_model(tmp_path)
    loops, heard, make, run = [], [], JobMaker.make, EngineLoop.run
    monkeypatch.setattr(EngineLoop, "run", lambda loop, to: (loops.append(loop), run(loop, to)))
    monkeypatch.setattr(
        JobMaker, "make", lambda *given: (heard.append(len(loops[0]._announced)), make(*given))[1]
    )
    with serving(tmp_path, LIMITS) as served:
        for prompt, status in ("Well?", 200), ("", 400), ("So?", 200):
            body = {"prompt": prompt, "max_tokens": 1, "add_special_tokens": False}
            assert served.http.post("/v1/completions", json=body).status_code == status
    assert heard == [1, 1, 1]
