"""A tiny chat model, and servers for it on a loopback port of their own."""

import asyncio
import contextlib
import re
import subprocess
import sys
import threading
import time

import httpx
import uvicorn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import save_random_model

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'fail' %}{{ raise_exception('no') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening | default('') }}{% endif %}"
)


def byte_tokenizer():
    """A token for each byte, so that random answers are full of split characters."""
    vocabulary = {piece: id for id, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE
    )


def save_chat_model(folder):
    """Returns the stock model and its tokenizer."""
    tokenizer = byte_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    stock = save_random_model(folder, "qwen3_moe", eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)
    return stock.requires_grad_(False), tokenizer


@contextlib.contextmanager
def server_thread(engine, tokenizer, settings):
    """Gives its URL."""
    from moefuse.server import running
    from moefuse.server.app import make_app

    service = running.make_service(engine, tokenizer, settings)
    server = uvicorn.Server(uvicorn.Config(make_app(service), log_level="critical", lifespan="off"))
    failures = []

    def serve():
        try:
            asyncio.run(running.serve(server, service.broker, listener))
        except Exception as error:
            failures.append(error)

    with running.bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
    if failures:
        raise failures[0]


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
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    match = re.search(rf"^{re.escape(name)} (\S+)$", text, re.MULTILINE)
    return float(match[1]) if match else 0


def wait_until(holds, seconds=20):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
