"""Whom the server refuses, and that no one client can hold it up."""

import contextlib
import json
import threading
import time

import httpx
import pytest
from fastapi import Request

from moefuse.runtime.requests import Limits
from moefuse.server import Access, settings
from moefuse.server.errors import ApiError
from moefuse.server.schemas import CompletionBody
from tests.support.serving import KEY, metric, save_chat_model, send_and_hold, serving, wait_until

PAGE = "https://app.example"
SHORT = {"prompt": "a", "max_tokens": 1}
WORDY = {"prompt": "a", "n": 4, "logprobs": 20, "ignore_eos": True}
POSTED = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/tokenize"
POSTED += "/v1/messages", "/v1/messages/count_tokens"
BODY_BYTES = 4 << 20
LIMITS = Limits(max_num_seqs=4, kv_cache_memory_bytes=1 << 25)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_chat_model(folder)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    allowed = {"origins": ["HTTPS://App.example:443/"], "hosts": ["proxy.example,b.example:80"]}
    with serving(folder, LIMITS, **allowed, body_bytes=BODY_BYTES) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        (
            "Host",
            ["localhost", "LocalHost:1", "127.0.0.2:8", "[::1]:8", "proxy.example:8", "b.example"],
            ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost"],
        ),
        (
            "Origin",
            [PAGE],
            ["null", "http://localhost:1", "http://app.example", f"{PAGE}.other.example"],
        ),
    ],
)
def test_only_named_hosts_and_origins_are_answered(served, name, allowed, refused):
    for value in *allowed, *refused:
        response = served.http.post("/v1/completions", json=SHORT, headers={name: value})
        assert response.status_code == (200 if value in allowed else 403), value
        assert value in allowed or f"--allowed-{name.lower()}s" in response.text


def test_a_named_origin_gets_cors_and_its_preflight_needs_no_key(served):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    with httpx.Client(base_url=served.url, headers={"Origin": PAGE}, trust_env=False) as page:
        replies = page.options("/v1/completions", headers=asked), page.get("/v1/models")
    assert [reply.status_code for reply in replies] == [200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {PAGE}
    assert served.http.get("/v1/models", headers={"Origin": served.url}).status_code == 200


@pytest.mark.parametrize(
    ("flags", "headers", "is_answered"),
    [
        (([], [], "0.0.0.0"), {"host": "any.example"}, True),
        (([], [], "0.0.0.0"), {"host": "any.example", "origin": "http://any.example"}, False),
        (([], ["a.example"], "0.0.0.0"), {"host": "any.example"}, False),
        (([], [], "127.0.0.1"), {"host": "any.example"}, False),
        (([], [], "127.0.0.1"), {"host": "localhost", "origin": PAGE}, False),
        (([], [], "127.0.0.1"), {"host": "given"}, True),
        ((["*"], ["*"], "127.0.0.1"), {"host": "any.example", "origin": PAGE}, True),
    ],
)
def test_the_defaults_follow_the_address(flags, headers, is_answered):
    origins, hosts, address = flags
    access = Access.from_flags(None, origins, hosts, "given", address)
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    request = Request({"type": "http", "headers": raw})
    if is_answered:
        access.check_site(request)
    else:
        with pytest.raises(ApiError):
            access.check_site(request)


def test_a_flag_that_could_match_nothing_is_refused_before_loading(command):
    for flag, value in ("--allowed-origins", "app.example"), ("--allowed-hosts", PAGE):
        assert f"{flag} takes" in command("serve", "no/such", "--port", 0, flag, value)[0]


def test_the_key_guards_every_route_but_health(served):
    for given in b"", KEY.encode(), b"Basic " + KEY.encode(), b"Bearer \xe9":
        headers = {"Authorization": given}
        for route in POSTED:
            assert served.http.post(route, headers=headers, json=SHORT).status_code == 401
        for route in "/metrics", "/v1/models", "/v1/models/tiny", "/health/x", "/unknown":
            assert served.http.get(route, headers=headers).status_code == 401
        assert served.http.get("/health", headers=headers).status_code == 200
    with httpx.Client(base_url=served.url, trust_env=False) as bare:
        for key, status in (KEY, 200), (KEY[:-1], 401), ("", 401):
            assert bare.get("/v1/models", headers={"x-api-key": key}).status_code == status
        assert bare.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_every_route_refuses_foreign_pages_and_large_bodies(served):
    for route in POSTED:
        assert served.http.post(route, headers={"Origin": "null"}).status_code == 403
        assert served.http.post(route, content=b" " * (BODY_BYTES + 1)).status_code == 413


def test_a_body_that_would_take_seconds_to_parse_is_refused_unparsed(served):
    many = [[]] * (settings.MOST_CONTAINERS + 1)
    for value, status in (many, 400), ('\\"' + json.dumps(many), 200):
        body = {"user": "\\", "metadata": value} | SHORT
        assert served.http.post("/v1/completions", json=body).status_code == status


def test_large_bodies_hold_up_neither_health_nor_small_requests(served, monkeypatch):
    parse, entered, released = CompletionBody.parse, threading.Event(), threading.Event()

    def slowly(data):
        if len(data) > BODY_BYTES // 8:
            entered.set()
            assert released.wait(20)
        return parse(data)

    monkeypatch.setattr(CompletionBody, "parse", slowly)
    with contextlib.ExitStack() as stack:
        stack.callback(released.set)
        for _ in range(33):  # more than asyncio has threads
            stack.enter_context(send_and_hold(served.url, SHORT | {"user": "a" * (1 << 19)}))
        assert entered.wait(20)
        assert served.http.get("/health", timeout=10).status_code == 200
        assert served.http.post("/v1/completions", json=SHORT, timeout=10).status_code == 200


def test_a_client_that_stops_reading_loses_its_seats(served, monkeypatch):
    monkeypatch.setattr(settings, "READER_SECONDS", 0.2)
    aborted = 'moefuse_sequences_total{reason="abort"}'
    before = metric(served.url, aborted)
    with send_and_hold(served.url, WORDY | {"max_tokens": 4000, "stream": True}):
        wait_until(lambda: metric(served.url, aborted) >= before + 4)
        wait_until(lambda: not served.engine.scheduler.running)


def test_a_client_that_reads_slowly_keeps_its_answer(served, monkeypatch):
    monkeypatch.setattr(settings, "READER_SECONDS", 1)
    with send_and_hold(served.url, WORDY | {"max_tokens": 200}) as client:
        data = b""
        while b"total_tokens" not in data:
            more = client.recv(4096)
            assert more
            data += more
            time.sleep(len(more) / 300_000)
    assert len(data) > 400_000


def test_an_unread_answer_does_not_keep_the_server_from_ending(folder, monkeypatch):
    monkeypatch.setattr(settings, "READER_SECONDS", 0.2)
    with serving(folder, LIMITS) as server:
        client = send_and_hold(server.url, WORDY | {"max_tokens": 100})
        assert client.recv(12) == b"HTTP/1.1 200"
        rescue = threading.Timer(20, client.close)
        rescue.start()
    assert rescue.is_alive()
    rescue.cancel()
    client.close()
