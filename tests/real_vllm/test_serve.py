"""The command itself, compiling the model as it does by default."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import requests

import moefuse
from tests.real_vllm.engine import prompts, served_copy
from tests.support.checkpoint_files import add_tokenizer
from tests.support.models import greedy_tokens

PATIENCE = 900  # seconds


@contextlib.contextmanager
def serving(folder, *options):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    add_tokenizer(folder, 256)
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--quantization", "moefuse"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", *options]
    command += ["--max-model-len", "64", "--max-num-batched-tokens", "64", "--max-num-seqs", "2"]
    command += ["--kv-cache-memory-bytes", "32M", "--gpu-memory-utilization", "0.05"]
    # The command looks up its version under a name that the CPU build is not installed by.
    (record := folder.parent / "vllm-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    environment = os.environ | {"PYTHONPATH": str(folder.parent)}
    with (folder.parent / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        yield server, f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
        server.kill()
        server.wait()


def test_completions(tmp_path):
    folder, prompt = served_copy("gptq_qwen2_moe_4b", tmp_path), prompts()[0].tolist()
    request = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    deadline, reply, client = time.monotonic() + PATIENCE, None, requests.Session()
    client.trust_env = False  # no proxy
    with serving(folder) as (server, address):
        while reply is None and server.poll() is None and time.monotonic() < deadline:
            time.sleep(1)
            with contextlib.suppress(requests.ConnectionError):
                reply = client.post(f"{address}/v1/completions", json=request, timeout=PATIENCE)
    log = (tmp_path / "log").read_text()
    assert reply is not None and reply.ok, log
    assert "moefuse runs on" in log and "AOT compil" in log
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    assert reply.json()["choices"][0]["token_ids"] == greedy_tokens(model, prompt, 12)


def test_data_parallelism_is_refused(tmp_path):
    folder = served_copy("awq_mixtral_g32_sharded", tmp_path)
    with serving(folder, "--data-parallel-size", "2", "--api-server-count", "1") as (server, _):
        assert server.wait(PATIENCE) != 0
    assert "moefuse does not support data parallelism" in (tmp_path / "log").read_text()
