"""The documentation's examples run as they are written, its flags exist, and its links lead on."""

import argparse
import contextlib
import functools
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from moefuse.cli import app
from tests.support.documents import PAGES, ROOT, anchors_of, blocks_of, inline_of, links_of
from tests.support.models import save_random_model
from tests.support.processes import slow
from tests.support.tokenizers import byte_tokenizer

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
# Folders of these names hold tiny models, so that no example has to be rewritten.
STAND_INS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "MODEL": "qwen3_moe",
    "benchmarks/configs/mixtral-8x7b": "mixtral",
    "benchmarks/configs/qwen3-30b-a3b": "qwen3_moe",
}
# Other projects' programs, and scripts without flags. tests/real_vllm parses vLLM's commands.
NOT_PARSED = {
    *("pip", "curl", "vllm", "lm_eval", "compute-sanitizer", "benchmarks/gsm8k.sh"),
    *(f".ci/{script.name}" for script in ROOT.glob(".ci/*")),
}
ADDRESS = "http://127.0.0.1:8000"
# `./run` without its setting up, which CI has done. The tests that it names are only collected.
RUN = """#!/usr/bin/env bash
case $1 in
setup | help) ;;
test) cd "$CHECKOUT" && exec python -m pytest --collect-only --quiet "${@:2}" ;;
python) exec "$@" ;;
*) exec moefuse "$@" ;;
esac
"""
PROGRAMS = {
    "python": f'"{sys.executable}"',
    "moefuse": "python -m moefuse",
    "torchrun": "python -m torch.distributed.run --local-addr 127.0.0.1",
    "curl": f"{shutil.which('curl')} --fail --silent --show-error --noproxy '*'",
}


@each_page
def test_links_lead_somewhere(page):
    for link in links_of(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link


@each_page
def test_the_files_that_a_page_names_exist(page):
    for token in inline_of(page):
        if re.fullmatch(r"(src|tests|csrc|benchmarks|\.ci|\.github)/[\w./-]+", token.content):
            assert (ROOT / token.content).exists(), token.content


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links_of(PAGES[0]))


def test_every_flag_and_variable_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    recorded = (ROOT / "tests/public_surface.txt").read_text()
    names = set(re.findall(r"--[a-z-]+|MOEFUSE_\w+", recorded))
    assert not {name for name in names if not re.search(rf"{name}(?![\w-])", text)}


def parse_moefuse(words, command=None):
    command = command or app.command()
    if hasattr(command, "commands") and not words[0].startswith("-"):
        return parse_moefuse(words[1:], command.commands[words[0]])
    if "--help" not in words:
        command.make_context("moefuse", words)


def parse_script(words):
    """Runs one of benchmarks/ until it has parsed its arguments."""
    stock, for_server = argparse.ArgumentParser.parse_known_args, []

    def parse_all(parser, *given):
        assert not stock(parser, *given)[1]
        for_server.extend(words[words.index("--") + 1 :] if "--" in words else ())
        raise StopIteration

    def parse_known(parser):
        for_server.extend(stock(parser)[1])
        raise StopIteration

    is_module = words[0] == "-m"
    run = runpy.run_module if is_module else runpy.run_path
    with (
        mock.patch.multiple(
            argparse.ArgumentParser, parse_args=parse_all, parse_known_args=parse_known
        ),
        mock.patch.object(sys, "argv", words[is_module:]),
        mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]),
        mock.patch.dict(os.environ),
        contextlib.chdir(ROOT),
        pytest.raises(StopIteration),
    ):
        run(words[is_module], run_name="__main__")
    parse_moefuse(["serve", "MODEL", *for_server])


def parse(words):
    match words:
        case ["./run", "test", *rest]:
            assert all((ROOT / word).exists() for word in rest if word.startswith("tests/"))
        case ["./run", "setup" | "help", *_]:
            pass
        case ["./run", "python", *rest] | ["python" | ".venv/bin/python", *rest]:
            parse_script(rest)
        case ["./run" | "moefuse", *rest]:
            parse_moefuse(rest)
        case ["torchrun", *rest]:
            from torch.distributed.run import parse_args

            given = parse_args(rest)
            if given.module:
                parse([given.training_script, *given.training_script_args])
        case [program, *_]:
            assert program in NOT_PARSED


@each_page
def test_every_example_parses(page):
    for block in blocks_of(page):
        assert block.language in ("sh", "python", "text", "json"), block.place
        if block.language == "python":
            compile(block.code, block.place, "exec")
        elif block.language == "sh":
            for words in block.commands():
                parse(words)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A folder that looks like a clone, with the models beside it."""
    folder, tokenizer = tmp_path_factory.mktemp("examples"), byte_tokenizer()
    shutil.copytree(
        ROOT / "benchmarks", folder / "benchmarks", ignore=shutil.ignore_patterns("configs")
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    for name, family in STAND_INS.items():
        save_random_model(folder / name, family, eos_token_id=tokenizer.eos_token_id, **sizes)
        tokenizer.save_pretrained(folder / name)
    (folder / "bin").mkdir()
    scripts = {f"bin/{name}": f'#!/bin/sh\nexec {line} "$@"\n' for name, line in PROGRAMS.items()}
    for name, text in (scripts | {"run": RUN}).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def runnable(page, language):
    return [block for block in blocks_of(page) if block.language == language and block.can_run]


def pages_with(language):
    pages = [page for page in PAGES if runnable(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pages_with("python")
def test_python_examples_run(cpu_kernels, workplace, monkeypatch, page):
    monkeypatch.chdir(workplace)
    names = {}
    for block in runnable(page, "python"):
        if not block.file_name:
            exec(compile(block.code, block.place, "exec"), names)


@contextlib.contextmanager
def shell(workplace, code):
    settings = {"CHECKOUT": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    settings["PATH"] = f"{workplace / 'bin'}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", code],
        cwd=workplace,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@slow
@pages_with("sh")
def test_shell_examples_run(cpu_kernels, workplace, page):
    """A server takes a free port, and runs until the page ends."""
    for block in runnable(page, "python"):
        if block.file_name:
            (workplace / block.file_name).write_text(block.code)
    start, url = functools.partial(shell, workplace), None
    with contextlib.ExitStack() as running:
        for block in runnable(page, "sh"):
            commands = list(block.commands())
            if commands[-1][1:2] == ["serve"]:
                server = running.enter_context(start(f"{block.code.rstrip()} --port 0"))
                url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
                continue
            assert url or ADDRESS not in block.code, f"{block.place} comes before its server"
            process = running.enter_context(start(block.code.replace(ADDRESS, url or ADDRESS)))
            _, report = process.communicate(timeout=300)
            assert process.returncode == 0, f"{block.place}\n{report}"
