"""A tiny chat model, and servers for it on a loopback port of their own."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import httpx

import moefuse
from moefuse.hf.planning import serving_engine
from moefuse.runtime import sampler
from tests.support.models import save_random_model
from tests.support.tokenizers import byte_tokenizer, codec_of

KEY = "s3cret"


def save_chat_model(folder, tokenizer=None, family="qwen3_moe"):
    """Returns the stock model and its tokenizer."""
    tokenizer = tokenizer or byte_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    stock = save_random_model(folder, family, eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return stock.requires_grad_(False), tokenizer


@contextlib.contextmanager
def server_thread(engine, codec, settings):
    """Gives its URL."""
    from moefuse.server import listening, running

    server, broker = running.make_server(engine, codec, settings)
    failures = []

    def serve():
        try:
            asyncio.run(running.serve(server, broker, listener))
        except Exception as error:
            failures.append(error)

    with listening.bind("127.0.0.1", 0) as listener:
        url = listening.listen(listener)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
    if failures:
        raise failures[0]


@contextlib.contextmanager
def serving(folder, limits, queue=1024, *, origins=(), hosts=(), body_bytes=100_000, **options):
    """A server in a thread, and an HTTP client that has its key."""
    from moefuse.server import Access, Settings

    model = moefuse.load(folder, **{"device": "cpu"} | options)
    engine, codec = serving_engine(model, limits), codec_of(folder)
    access = Access.from_flags(KEY, origins, hosts, "127.0.0.1", "127.0.0.1")
    log = []
    settings = Settings(["tiny", "org/alias"], access, body_bytes, queue, log.append)
    headers = {"Authorization": f"Bearer {KEY}"}
    with (
        server_thread(engine, codec, settings) as url,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http,
    ):
        yield SimpleNamespace(url=url, http=http, engine=engine, codec=codec, log=log)


@contextlib.contextmanager
def scripted(tokenizer, script):
    """The model wants to say `script(prompt)` and end. A grammar may still forbid that."""
    stock = sampler.sample

    def sample(logits, chunks):
        logits = logits.clone()
        for row, sequence in enumerate(chunk.sequence for chunk in chunks):
            prompt = sequence.request.prompt
            wanted = [
                *tokenizer(script(tokenizer.decode(prompt))).input_ids,
                tokenizer.eos_token_id,
            ]
            logits[row, wanted[min(len(wanted) - 1, len(sequence.tokens) - len(prompt))]] += 1000
        return stock(logits, chunks)

    with mock.patch.object(sampler, "sample", sample):
        yield


def send_and_hold(url, fields):
    """The socket of a completion request. It takes little of the answer unless it is read."""
    body, connection = json.dumps(fields), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@contextlib.contextmanager
def server_process(model, *arguments):
    """`moefuse serve`. Gives its process and URL."""
    command = [sys.executable, "-m", "moefuse", "serve", model, "--port", 0, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if match := re.fullmatch(r"Serving .* at (\S+)\n", line):
                    break
            else:
                raise RuntimeError("the server did not start")
            threading.Thread(
                target=sys.stderr.writelines, args=[process.stderr], daemon=True
            ).start()
            yield process, match[1]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def metric(url, name):
    headers = {"Authorization": f"Bearer {KEY}"}
    text = httpx.get(f"{url}/metrics", headers=headers, trust_env=False).text
    match = re.search(rf"^{re.escape(name)} (\S+)$", text, re.MULTILINE)
    return float(match[1]) if match else 0


def wait_until(holds, seconds=20):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
