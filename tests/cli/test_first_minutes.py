"""A mistake is reported at once, and a wait is never silent."""

import io
import itertools
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moefuse import progress, server
from moefuse.bench import plots
from moefuse.server.listening import listen
from tests.support.checkpoint_files import FIXTURES

MODEL = str(FIXTURES / "gptq_qwen2_moe_4b")
MISTAKES = {
    "neither a folder": ["generate", "no/such/folder", "hi"],
    "holds adapter_config.json": ["generate", MODEL, "hi", "--adapter", __file__],
    "revision applies": ["serve", MODEL, "--revision", "main"],
    "device must be": ["serve", MODEL, "--device", "gpu"],
    "activation_dtype must be": ["bench", "latency", MODEL, "--activation-dtype", "int2"],
    "dtype must be": ["inspect", MODEL, "--dtype", "int8"],
    "GGUF": ["inspect", "model.gguf"],
    "not 'int5'": ["quantize", MODEL, "out", "--quantize", "int5"],
    "not 'fp9'": ["bench", "layer", "--shape", "8,2,64,64", "--quantize", "fp8,fp9"],
    "has no config.json": ["chat", str(FIXTURES)],
    "has no adapter_config.json": ["chat", MODEL, "--adapter", MODEL],
    "the name is empty": ["chat", MODEL, "--adapter", ""],
    "--system is not valid UTF-8": ["chat", MODEL, "--system", "\udce9"],
    "the prompt is not valid UTF-8": ["generate", MODEL, "\udce9"],
    "standard input holds nothing": ["generate", MODEL, "-"],
    "raise --max-model-len": ["bench", "latency", MODEL, "--max-model-len", "99"],
    "--allowed-origins takes": ["serve", MODEL, "--port", "0", "--allowed-origins", "a.b"],
    "no host's name": ["serve", MODEL, "--host", "a..b"],
    "is not empty": ["quantize", MODEL, str(FIXTURES)],
    "is a file": ["quantize", MODEL, f"{__file__}/out"],
}


TRYING = """
import sys
from moefuse.cli.outcome import run_command
for arguments in {}:
    try:
        run_command(arguments)
    except SystemExit as exit:
        print("too late" if "torch" in sys.modules else exit)
"""


def test_bad_arguments_fail_before_torch_is_imported():
    with server.bind("127.0.0.1", 0) as loading:  # as another server holds it, before it is ready
        port = str(loading.getsockname()[1])
        mistakes = MISTAKES | {"already in use": ["serve", MODEL, "--port", port]}
        command = [sys.executable, "-c", TRYING.format(list(mistakes.values()))]
        lines = subprocess.check_output(command, text=True, input="", timeout=60).splitlines()
    for words, line in zip(mistakes, lines, strict=True):
        assert words in line


def test_a_port_can_be_taken_again_while_its_last_connections_linger():
    port = 0
    for _ in range(2):
        with server.bind("127.0.0.1", port) as listener:
            port = int(listen(listener).rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)):
                listener.accept()[0].close()


@pytest.mark.parametrize("pip", ["sleep 1.3", "exit 7"])
def test_the_first_setup_shows_progress_until_it_ends(tmp_path, pip):
    run = shutil.copy(Path(__file__).parents[2] / "run", tmp_path)
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in "pyproject.toml", "CMakeLists.txt", "csrc", ".venv/bin/pip":
        (tmp_path / name).touch(0o755)
    (tools / "python").touch(0o755)
    (tools / "python").write_text(f"#!/bin/sh\ncase $2 in pip) {pip};; moefuse) echo ran;; esac")
    ran = subprocess.run([run, "chat"], capture_output=True, text=True, timeout=60)
    if pip == "exit 7":
        assert (ran.returncode, ran.stdout) == (7, "")
    else:
        assert ran.stdout == "ran\n" and re.search(r"setting up \.\.\. \d+ s\n", ran.stderr)


def test_a_pipe_gets_lines_even_through_many_short_stages(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.1)
    monkeypatch.setattr(progress, "_last_line", None)
    with progress.stage("In a library's caller"):
        time.sleep(0.2)
    assert capsys.readouterr().err == ""
    progress.show_in_pipes()
    for _ in range(20):
        with progress.stage("Outer"), progress.stage("Inner\x1b") as stage:
            stage.extent = "5%"
            time.sleep(0.03)
    assert re.search(r"Inner\\x1b: 5% \.\.\. \d+ s\n", capsys.readouterr().err)
    time.sleep(0.15)
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_one_line_that_goes_away(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    with progress.stage("Working"):
        deadline = time.monotonic() + 10
        while "Working" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Working ... " in terminal.getvalue() and terminal.getvalue().endswith("\x1b[2K")


@pytest.mark.parametrize("curves", [1, 12])
def test_a_legend_covers_no_panel(monkeypatch, tmp_path, curves):
    figures = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rows = [
        {"shape": shape, "tokens": tokens, "weights": "int4-g128", "dtype": "bfloat16"}
        | {"mode": "fused", "skew": skew, "microseconds": {"p50": tokens + skew}}
        | {"floor_microseconds": 0.5}
        for shape, tokens, skew in itertools.product("ab", (1, 64), range(curves))
    ]
    plots.plot_layers(rows, "machine", tmp_path / "chart.png")
    (figure,) = figures
    figure.draw_without_rendering()
    for own, other in itertools.product(figure.axes, repeat=2):
        legend = own.get_legend().get_window_extent()
        assert not legend.overlaps(other.bbox) and legend.y0 >= 0
