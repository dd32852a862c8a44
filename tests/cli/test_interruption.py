"""Ctrl-C ends every command promptly, with one line and no traceback."""

import os
import select
import signal
import sys
import time

import httpx
import pytest

from tests.support.checkpoint_files import add_tokenizer
from tests.support.models import save_random_model
from tests.support.processes import slow, start_process

pytestmark = pytest.mark.usefixtures("cpu_kernels")
PATIENCE = 5  # seconds, on a busy machine; each job below would go on for much longer

# Runs the command, but reports when the function that it is given is first called, and makes that
# call last: by repeating it, or with one native call that takes minutes and hears no signal.
PROGRAM = """
import hashlib, importlib.abc, os, pkgutil, sys
from moefuse.cli import main

descriptor, place, delay = (sys.argv.pop(1) for _ in range(3))
module, _, name = place.rpartition(".")

def reached(call):
    os.write(int(descriptor), b"!")
    while delay == "repeat":
        call()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 1 << 30)

class Importer(importlib.abc.MetaPathFinder):
    def find_spec(self, wanted, *_):
        if wanted == name:
            try:
                reached(lambda: None)
            except BaseException as error:  # as extension modules do
                raise ImportError("could not be initialized") from error

if module == "import":
    sys.meta_path.insert(0, Importer())
else:
    owner = pkgutil.resolve_name(module)
    stock = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: reached(lambda: stock(*given, **named)))
main()
"""
COMMANDS = {
    "generate": "generate MODEL w5 --device cpu",
    "serve": "serve MODEL --port 0 --device cpu --kv-cache-memory-bytes 20000000",
    "inspect": "inspect MODEL",
    "quantize": "quantize MODEL OUT --device cpu",
    "layer": "bench layer --shape 8,2,256,128 --device cpu",
    "latency": "bench latency MODEL --device cpu",
}
LOADING = "moefuse.loading.builder.Builder.experts"
STEP = "moefuse.backends.cpu.decoder.NativeDecoder.step"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "qwen3_moe", eos_token_id=None, max_position_embeddings=99_999)
    add_tokenizer(folder, 96)
    return folder


@pytest.fixture
def start(model, tmp_path):
    started = []

    def run(launcher, command, *more, **options):
        paths = {"MODEL": model, "OUT": tmp_path / "out"}
        arguments = [paths.get(word, word) for word in COMMANDS[command].split()]
        started.append(start_process(sys.executable, *launcher, *arguments, *more, **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def assert_ctrl_c_ends(process):
    process.send_signal(signal.SIGINT)
    _, report = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130, report
    assert report.splitlines()[-1] == "moefuse: interrupted"
    assert not any(word in report for word in ("Traceback", "Exception", "rror")), report


def in_ci(*case):
    return pytest.param(*case, marks=slow)


@pytest.mark.parametrize(
    ("command", "place", "delay"),
    [
        ("generate", "import.typer", "repeat"),
        *((command, "import.torch", "repeat") for command in COMMANDS),
        ("layer", "import.torch", "native"),
        ("quantize", "moefuse.checkpoints.export.output_folder.save_file", "repeat"),
        in_ci("quantize", "moefuse.checkpoints.export.output_folder.save_file", "native"),
        in_ci("generate", LOADING, "repeat"),
        in_ci("serve", LOADING, "native"),
        in_ci("inspect", "moefuse.loading.inspect_checkpoint", "repeat"),
        in_ci("generate", STEP, "native"),
        in_ci("latency", "moefuse.runtime.engine.Engine.step", "repeat"),
        in_ci("layer", "moefuse.bench.machine.measure_machine", "repeat"),
    ],
)
def test_at_each_stage(start, tmp_path, command, place, delay):
    heard, told = os.pipe()
    process = start(["-c", PROGRAM, told, place, delay], command, pass_fds=[told])
    os.close(told)
    with os.fdopen(heard, "rb", buffering=0) as pipe:
        assert select.select([pipe], [], [], 180)[0]
        assert pipe.read(1), process.stderr.read()
        time.sleep(0.5 * (delay == "native"))  # for the call to begin
        assert_ctrl_c_ends(process)
    # Only a write that is stuck leaves its files, for the next run to clear.
    is_stuck = (command, delay) == ("quantize", "native")
    assert [path.name for path in tmp_path.glob("*/*")] == [".moefuse-partial"] * is_stuck
    assert (tmp_path / "out").exists() == is_stuck


def test_while_decoding(start):
    process = start(["-m", "moefuse"], "generate", "--max-new-tokens", 99_000)
    assert process.stdout.read(1), process.stderr.read()
    assert_ctrl_c_ends(process)


@slow
def test_a_server_does_not_wait_for_an_open_request(start):
    process = start(["-m", "moefuse"], "serve")
    url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
    body = {"prompt": "w5", "max_tokens": 4000, "n": 64, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data:")
        assert_ctrl_c_ends(process)
