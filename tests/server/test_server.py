"""`moefuse serve` through the openai package, against stock transformers."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import re
import signal
import socket
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch

from moefuse.runtime.requests import Limits
from moefuse.server.errors import ApiError
from moefuse.server.jobs import JobMaker
from moefuse.server.schemas import Body, ChatBody, CompletionBody
from tests.support import serving as support
from tests.support.checkpoint_files import copy_of
from tests.support.models import greedy_tokens
from tests.support.serving import (
    KEY,
    metric,
    save_chat_model,
    send_and_hold,
    server_process,
    wait_until,
)
from tests.support.tokenizers import END

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of completions

PROMPT = "Grüße aus 東京"
HELLO = [{"role": "user", "content": "Hello"}]
BEYOND_OPENAI = {"top_k", "min_p", "ignore_eos", "repetition_penalty", "stop_token_ids"}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    stock, tokenizer = save_chat_model(folder)
    return SimpleNamespace(folder=folder, stock=stock, tokenizer=tokenizer)


def connect(url, kind=openai.OpenAI, key=KEY):
    return kind(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


@contextlib.contextmanager
def serving(tiny, limits, queue):
    with support.serving(tiny.folder, limits, queue) as server:
        yield SimpleNamespace(client=connect(server.url), **vars(server), **vars(tiny))


@pytest.fixture(scope="module")
def served(tiny):
    with serving(tiny, Limits(kv_cache_memory_bytes=1 << 24), 1024) as server:
        yield server


def complete(served, prompt=PROMPT, **options):
    own = {name: options.pop(name) for name in BEYOND_OPENAI & options.keys()}
    options = {"temperature": 0, "extra_body": own} | options
    return served.client.completions.create(model="tiny", prompt=prompt, **options)


def chat(served, messages=HELLO, **options):
    options = {"temperature": 0, "max_completion_tokens": 12} | options
    return served.client.chat.completions.create(model="tiny", messages=messages, **options)


def stock_text(tiny, prompt, count):
    tokens = greedy_tokens(tiny.stock, tiny.tokenizer(prompt).input_ids, count)
    return tiny.tokenizer.decode(tokens, skip_special_tokens=True)


def test_prompts_in_all_four_forms(served):
    texts = [PROMPT, "b"]
    ids, expected = (
        served.tokenizer(texts).input_ids,
        [stock_text(served, each, 16) for each in texts],
    )
    for prompt, count in (texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2):
        answer = complete(served, prompt)
        assert [choice.text for choice in answer.choices] == expected[:count]
        assert {choice.finish_reason for choice in answer.choices} == {"length"}
        usage, read = answer.usage, sum(map(len, ids[:count]))
        assert (usage.prompt_tokens, usage.total_tokens) == (read, read + 16 * count)


def test_streamed_choices_join_to_the_whole_ones(served):
    options = {"prompt": [PROMPT, "b"], "n": 2, "temperature": 3, "seed": 5, "max_tokens": 150}
    whole = complete(served, **options)
    *chunks, last = complete(served, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
    assert len({choice.text for choice in whole.choices}) == 4


def test_a_seed_fixes_the_answer_in_any_company(served):
    def texts(prompt=PROMPT, **options):
        return [each.text for each in complete(served, prompt, temperature=1, **options).choices]

    assert texts(seed=1) == texts(["other", PROMPT], seed=1)[1:] != texts(seed=2)
    assert texts() != texts()
    for greedy in {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}:
        assert texts(**greedy) == [stock_text(served, PROMPT, 16)]


def test_penalties_reach_the_sampler(served):
    a, b = served.tokenizer("ab").input_ids
    options = {"logit_bias": {a: 100, b: 80}, "max_tokens": 30}
    assert complete(served, **options).choices[0].text == "a" * 30
    # Ten more of one letter make up for its lead of 20.
    assert 8 <= complete(served, **options, frequency_penalty=2).choices[0].text.count("b") <= 12


def test_presence_and_repetition_penalties_and_stop_ids(served):
    a, b = served.tokenizer("ab").input_ids
    logits = served.stock(torch.tensor([[*served.tokenizer(PROMPT).input_ids, a]])).logits[0, -1]
    first = served.stock(torch.tensor([served.tokenizer(PROMPT).input_ids])).logits[0, -1]
    assert first[a] - first[b] > logits[a] - logits[b] - 1
    # A bias that puts a ahead by 1 for the second token, and so also for the first.
    options = {"logit_bias": {a: 50 + float(logits[b] - logits[a]) + 1, b: 50}, "max_tokens": 2}
    texts = [
        complete(served, **options, **more).choices[0].text
        for more in (
            {},
            {"presence_penalty": 2},
            {"repetition_penalty": 2},
            {"stop_token_ids": [a]},
        )
    ]
    assert texts[0] == "aa" and texts[1] == "ab" and texts[3] == ""
    assert texts[2][0] == "b"  # the prompt holds an a already


def test_options_that_vllm_adds(served):
    end = served.tokenizer.eos_token_id
    kept = {"ignore_eos": True, "skip_special_tokens": False}
    answer = complete(served, logit_bias={end: 100}, max_tokens=2, extra_body=kept)
    assert answer.choices[0].text == END * 2
    options = {"include_usage": True, "continuous_usage_stats": True}
    letter = {served.tokenizer("a").input_ids[0]: 100}
    chunks = complete(served, logit_bias=letter, max_tokens=3, stream=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-1] == 3
    begun = [*HELLO, {"role": "assistant", "content": "So"}]
    answer = chat(served, begun, extra_body={"continue_final_message": True})
    prompt = f"[user]Hello{END}[assistant]So"
    assert answer.choices[0].message.content == stock_text(served, prompt, 12)


def test_a_long_list_of_tokens_is_refused_before_its_entries_are_read():
    for field, value in ("stop_token_ids", [-1] * 1025), ("logit_bias", dict.fromkeys(range(1025))):
        with pytest.raises(ApiError, match="at most 1024 tokens"):
            CompletionBody.parse(json.dumps({"prompt": "a", field: value}).encode())


def test_a_model_that_scores_in_one_piece_limits_the_prompt(served, monkeypatch):
    runner = served.engine.runner
    monkeypatch.setattr(runner, "layout", dataclasses.replace(runner.layout, resumes=False))
    monkeypatch.setattr("moefuse.server.jobs._MOST_LOGITS", 3 * runner.vocabulary)
    jobs = JobMaker(served.codec, served.engine)
    assert jobs.make(CompletionBody(prompt="abc", echo=True, logprobs=1)).requests
    with pytest.raises(ApiError, match="at most 3 tokens"):
        jobs.make(CompletionBody(prompt="abcd", echo=True, logprobs=1))


def test_a_stop_string_ends_the_answer_and_never_shows(served):
    letters = dict.fromkeys(served.tokenizer("abc").input_ids, 100)
    options = {"logit_bias": letters, "temperature": 9, "seed": 0, "max_tokens": 60}
    text = complete(served, **options).choices[0].text
    stop = text[30:35]
    cut = complete(served, **options, stop=["abcx", stop])
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert cut.usage.completion_tokens == text.index(stop) + 5
    chunks = complete(served, **options, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == cut.choices[0].text
    assert complete(served, **options, stop=text[-3:] + "x").choices[0].text == text


def test_a_stop_may_be_shown_or_put_off(served):
    a, end = served.tokenizer(f"a{END}").input_ids

    def text(bias, **fields):
        return complete(served, logit_bias=bias, extra_body=fields).choices[0].text

    assert text({a: 100}, stop="aa", include_stop_str_in_output=True) == "aa"
    assert text({a: 100}, stop_token_ids=[a], include_stop_str_in_output=True) == "a"
    assert text({a: 100}, stop="a", min_tokens=3) == text({a: 50, end: 100}, min_tokens=3) == "aaa"


def test_the_end_token_ends_the_answer_unless_ignored(served):
    bias = {served.tokenizer.eos_token_id: 100}
    ended, ignored = (complete(served, logit_bias=bias, ignore_eos=each) for each in (False, True))
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    assert (ended.usage.completion_tokens, ignored.usage.completion_tokens) == (1, 16)


@pytest.mark.parametrize("count", [0, 2])
def test_echo_scores_the_prompt(served, count):
    prompt = "Scored in more than one step. " * 20
    ids = served.tokenizer(prompt).input_ids
    whole = torch.tensor(ids + greedy_tokens(served.stock, ids, 2)[:count])
    expected = served.stock(whole[None]).logits[0, :-1].log_softmax(1)
    for form in prompt, ids:
        (choice,) = complete(served, form, echo=True, logprobs=3, max_tokens=count).choices
        scores = choice.logprobs
        assert choice.text.startswith(prompt) and scores.tokens[: len(ids)] == list(prompt)
        assert scores.text_offset[: len(ids)] == list(range(len(ids)))
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        own = expected.gather(1, whole[1:, None])[:, 0]
        assert scores.token_logprobs[1:] == pytest.approx(own.tolist(), abs=1e-3)
        likeliest = torch.tensor([list(each.values())[:3] for each in scores.top_logprobs[1:]])
        torch.testing.assert_close(likeliest, expected.topk(3).values, atol=1e-3, rtol=0)


def test_chat_applies_the_template(served):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    options = {"extra_body": {"chat_template_kwargs": {"opening": "So"}}}
    prompt = f"[system]Be brief{END}[user]one\ntwo{END}[assistant]So"
    answer = chat(served, messages, **options)
    assert answer.usage.prompt_tokens == len(served.tokenizer(prompt).input_ids)
    assert answer.choices[0].message.content == stock_text(served, prompt, 12)
    deltas = [chunk.choices[0].delta for chunk in chat(served, messages, stream=True, **options)]
    assert "".join(delta.content for delta in deltas) == answer.choices[0].message.content
    assert [delta.role for delta in deltas[:2]] == ["assistant", None]
    assert chat(served, [*HELLO, answer.choices[0].message.model_dump(), *HELLO]).choices


def test_chat_logprobs_spell_the_answer_in_bytes(served):
    (choice,) = chat(served, logprobs=True, top_logprobs=2, max_completion_tokens=40).choices
    rows = choice.logprobs.content
    spelled = bytes(byte for row in rows for byte in row.bytes)
    assert not spelled.isascii() and spelled.decode(errors="replace") == choice.message.content
    assert all(
        len(row.top_logprobs) == 2 and row.top_logprobs[0].logprob == row.logprob for row in rows
    )


def test_models_health_and_metrics(served):
    assert [model.id for model in served.client.models.list()] == ["tiny", "org/alias"]
    assert served.client.models.retrieve("org/alias").max_model_len == 4096
    assert httpx.get(f"{served.url}/health", trust_env=False).status_code == 200
    before = metric(served.url, "moefuse_generation_tokens_total")
    complete(served, max_tokens=5, ignore_eos=True)
    assert metric(served.url, "moefuse_generation_tokens_total") == before + 5


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        *(
            ({"prompt": each}, 400, "prompt")
            for each in ("", [], [[]], [257], [-1], [1, "a"], None)
        ),
        ({"prompt": ["a"] * 257}, 400, "prompt"),
        ({"prompt": "a" * 4081}, 400, "prompt"),
        ({"prompt": "a" * 90_000}, 400, "prompt"),
        ({"prompt": "a" * 100_001}, 413, None),
        ({"prompt": "\ud800"}, 400, None),
        ({"model": "other"}, 404, "model"),
        ({"n": 257}, 400, "n"),
        ({"n": 200, "max_tokens": 4000, "logprobs": 20}, 400, "logprobs"),
        *(
            ({name: value}, 400, name)
            for name, value in [
                *(("max_tokens", 0), ("max_tokens", 1.5), ("temperature", -1), ("top_p", 2)),
                *(("temperature", float("nan")), ("logprobs", 21), ("stop", [1]), ("seed", "1")),
                *(("logit_bias", {"257": 1}), ("logit_bias", {"a": 1}), ("best_of", 2)),
                *(("suffix", "x"), ("min_tokens", 17), ("guided_regex", "a+"), ("temprature", 0)),
            ]
        ),
        ({"messages": []}, 400, "messages"),
        (user("fail"), 400, "messages"),
        (user(None), 400, "messages[0].content"),
        (
            user([{"type": "image_url", "image_url": {"url": "data:,"}}]),
            400,
            "messages[0].content[0].type",
        ),
        *(
            (user("a") | {name: value}, 400, name)
            for name, value in [
                ("tools", [{"type": "function", "function": {"name": "f"}}]),
                ("top_logprobs", 2),
                ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
            ]
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_requests_are_refused_in_openais_shape(served, fields, status, param):
    route, fields = ("chat/", fields) if "messages" in fields else ("", {"prompt": "a"} | fields)
    response = served.http.post(f"/v1/{route}completions", content=json.dumps(fields))
    error = response.json()["error"]
    named = error["param"] and re.sub(r"^(prompt|stop|logit_bias)\W.*", r"\1", error["param"])
    assert (response.status_code, named) == (status, param)
    assert error.keys() == {"message", "type", "param", "code"}


def test_a_long_text_of_few_tokens_is_read_whole(served):
    assert complete(served, END * 3500, max_tokens=1).usage.prompt_tokens == 3500


def test_bodies_that_are_not_requests(served):
    endless = (b" " * 10_000 for _ in range(11))  # sent in chunks, with no length ahead
    for content, status in (
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 9999, 400),
        (endless, 413),
    ):
        assert served.http.post("/v1/completions", content=content).status_code == status
    assert served.http.get("/v1/completions").json()["error"]["message"].startswith("Method Not")
    assert served.http.get("/v1/embeddings").status_code == 404


def test_parameters_that_ask_for_nothing_are_accepted(served):
    idle = {"tools": [], "tool_choice": "none", "user": "u", "stop": None, "anything": None}
    assert chat(served, extra_body=idle, response_format={"type": "text"}).choices


def test_a_wrong_key_is_the_clients_authentication_error(served):
    with pytest.raises(openai.AuthenticationError):
        connect(served.url, key=KEY[:-1]).models.list()


def test_a_typed_special_token_is_text_in_a_chat_alone(served):
    answer = chat(served, **user(END), max_completion_tokens=1)
    assert answer.usage.prompt_tokens == len(f"[user]{END}[assistant]") + 1
    assert complete(served, END, max_tokens=1).usage.prompt_tokens == 1


def test_cached_prefixes_are_shared_by_salt_or_else_by_user(served):
    def is_found(**fields):
        before = served.engine.scheduler.cache.shared_tokens
        complete(served, "whose secret? " * 4, max_tokens=1, extra_body=fields)
        return served.engine.scheduler.cache.shared_tokens > before

    pools = {}, {"user": "a"}, {"user": "b"}, {"cache_salt": "a"}, {"cache_salt": "c", "user": "a"}
    assert not any(is_found(**pool) for pool in pools)
    assert all(is_found(**pool) for pool in (*pools, {"cache_salt": "c", "user": "z"}))


def test_the_generation_config_gives_the_defaults(tiny, tmp_path):
    folder, ids = copy_of(tiny.folder, tmp_path), tiny.tokenizer(PROMPT).input_ids
    settings = {"do_sample": False, "repetition_penalty": 1.5}
    settings["suppress_tokens"] = [*range(94, 257)]  # all but visible ASCII
    answer = tiny.stock.generate(torch.tensor([ids]), max_new_tokens=16, **settings)[0, len(ids) :]
    text = tiny.tokenizer.decode(answer)
    saved = settings | {"temperature": 9, "stop_strings": text[9:11], "use_cache": False}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    with support.serving(folder, Limits(max_num_seqs=1, max_model_len=64)) as server:

        def ask(**fields):
            reply = server.http.post("/v1/completions", json={"prompt": PROMPT} | fields)
            return reply.json()["choices"][0]["text"]

        assert ask() == ask(logit_bias={"200": 100}) == text.partition(text[9:11])[0]
        assert ask(ignore_eos=True) == text != ask(ignore_eos=True, temperature=9)


def test_no_value_of_a_request_gets_a_500(served):
    huge = int("9" * 4200)
    odd = [huge, -1, 0, 1, 1e-300, 1e308, True, "", "\0", [], [huge], [""], {}, {"0": -100}]
    few = {"max_tokens": 2, "echo": True}
    for route, kind, given in (
        ("completions", CompletionBody, few | {"prompt": "a", "logprobs": 1}),
        ("chat/completions", ChatBody, few | user("a") | {"logprobs": True}),
    ):
        own = kind.model_fields.keys() - (Body.model_fields.keys() if kind is ChatBody else set())
        for name, value in itertools.product(own, odd):
            response = served.http.post(f"/v1/{route}", json=given | {name: value})
            assert response.status_code in (200, 400, 404), (name, value)
            assert "server_error" not in response.text, (name, value)
    for opening in "\ud800", [[]], {"a": None}:
        body = json.dumps(user("a") | few | {"chat_template_kwargs": {"opening": opening}})
        assert served.http.post("/v1/chat/completions", content=body).status_code < 500


def test_256_requests_at_once_are_all_answered(served):
    async def ask_all():
        async with connect(served.url, openai.AsyncOpenAI) as client:
            options = {"model": "tiny", "max_tokens": 4, "temperature": 0}
            asked = (client.completions.create(prompt="ab"[at % 2], **options) for at in range(256))
            return await asyncio.gather(*asked)

    texts = [answer.choices[0].text for answer in asyncio.run(ask_all())]
    assert texts == [stock_text(served, prompt, 4) for prompt in "ab"] * 128


def test_a_full_queue_refuses_and_a_disconnection_frees_its_place(tiny, monkeypatch):
    with serving(tiny, Limits(max_num_seqs=1), 1) as server:
        books = server.engine.scheduler
        with monkeypatch.context() as patch:
            patch.setattr(
                books, "schedule", lambda budget: []
            )  # nothing ends unless it is cancelled
            with (
                send_and_hold(server.url, ENDLESS),
                send_and_hold(server.url, ENDLESS | {"stream": True}),
            ):
                wait_until(lambda: len(books.waiting) == 2)
                with pytest.raises(openai.RateLimitError):
                    complete(server)
            wait_until(lambda: not books.waiting)
        with send_and_hold(server.url, ENDLESS | {"stream": True}) as connection:
            wait_until(lambda: b"data:" in connection.recv(1000))
        assert complete(server).choices[0].text == stock_text(tiny, PROMPT, 16)
        assert metric(server.url, 'moefuse_sequences_total{reason="abort"}') == 3


def test_a_failed_step_is_reported_and_the_server_goes_on(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(served.engine.runner), "__call__", lambda *arguments: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            complete(served)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(complete(served, stream=True))
    assert complete(served).choices


def test_a_dead_engine_fails_its_requests_and_ends_the_server(tiny):
    with pytest.raises(ZeroDivisionError), serving(tiny, Limits(max_num_seqs=1), 1) as server:
        server.engine.scheduler.commit = lambda chunks: 1 / 0
        with pytest.raises(openai.InternalServerError):
            complete(server)


@pytest.mark.parametrize(
    "ranks", [(), ("--tensor-parallel-size", 2, "--enable-expert-parallel")], ids=["one", "two"]
)
def test_the_command_serves_and_sigterm_lets_requests_finish(cpu_kernels, tiny, ranks):
    arguments = "--device", "cpu", "--served-model-name", "tiny", "--max-model-len", 400, *ranks
    with server_process(tiny.folder, *arguments) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        server = SimpleNamespace(client=connect(url))
        texts = [choice.text for choice in complete(server, [PROMPT, "b"]).choices]
        assert texts == [stock_text(tiny, prompt, 16) for prompt in (PROMPT, "b")]
        schema = {"name": "a", "schema": {"enum": ["yes", "no"]}}
        shaped = {"response_format": {"type": "json_schema", "json_schema": schema}}
        for choice in complete(server, n=4, temperature=9, extra_body=shaped).choices:
            assert json.loads(choice.text) in ("yes", "no")
        options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 1}
        count = 20 if ranks else 300  # enough to outlast the signal
        stream = complete(server, n=4, max_tokens=count, ignore_eos=True, **options)
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 4 * count
        assert process.wait(30) == 0


def test_local_ranks_get_as_long_as_their_requests_take(command, monkeypatch):
    def launch(count, grace):
        raise SystemExit(f"{count} ranks, {grace} seconds")

    monkeypatch.setattr("moefuse.cli.ranks._launch", launch)
    assert "2 ranks, inf seconds" in command("serve", "model", "--tensor-parallel-size", 2)[0]


def test_a_port_in_use_is_reported_before_loading(command, tmp_path):
    (tmp_path / "config.json").write_text("not JSON")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, *_ = command("serve", tmp_path, "--port", taken.getsockname()[1])
    assert "cannot listen on 127.0.0.1" in status
