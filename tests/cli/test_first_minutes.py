"""A mistake is reported at once, and a wait is never silent."""

import io
import itertools
import re
import subprocess
import sys
import time

import pytest

from moefuse import progress
from moefuse.bench import plots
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
}


def test_bad_arguments_fail_before_torch_is_imported():
    script = f"""
import sys
from moefuse.cli.outcome import run_command
sys.modules["torch"] = None
for arguments in {list(MISTAKES.values())}:
    try:
        run_command(arguments)
    except SystemExit as exit:
        print(exit)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for words, line in zip(MISTAKES, lines, strict=True):
        assert words in line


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
