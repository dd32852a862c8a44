"""`moefuse chat`, and the sampling flags that it shares with `generate`."""

import io
import os
import pty
import re
import select
import signal

import pytest
import torch

from tests.support.formats import family_tokenizer
from tests.support.processes import MOEFUSE, slow, start_process
from tests.support.serving import save_chat_model, scripted
from tests.support.tokenizers import END

LONG = "A question that fills more than one page of the cache"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    stock, tokenizer = save_chat_model(folder)
    stock.generation_config.suppress_tokens = [*range(94, 257)]  # all but visible ASCII
    stock.generation_config.save_pretrained(folder)
    return folder, stock, tokenizer


@pytest.fixture
def chat(command, monkeypatch):
    def run(folder, typed, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return command("chat", folder, "--device", "cpu", "--max-model-len", 256, *flags)

    return run


def test_each_piped_line_is_a_turn_that_goes_on_from_the_cache(chat, tiny):
    folder, stock, tokenizer = tiny

    def answer(prompt):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        return tokenizer.decode(stock.generate(ids, max_new_tokens=8)[0, -8:])

    opening = f"[system]Be brief{END}[user]{LONG}{END}[assistant]"
    first = answer(opening)
    second = answer(f"{opening}{first}{END}[user]And?{END}[assistant]")
    typed = f"\ufeff{LONG}\r\n\nAnd?\n/clear\n{LONG}\n/exit\nUnread"
    flags = "--system", "Be brief", "--temperature", 0, "--max-new-tokens", 8
    status, out, err = chat(folder, typed, *flags)
    assert not status and out.splitlines() == [first, second, first]
    assert re.findall(r"(\d+) of them cached", err) == ["0", "64", "64"]


def test_old_turns_make_room_and_a_message_beyond_the_context_is_refused(chat, tiny):
    status, out, err = chat(tiny[0], f"{LONG}\n" * 3 + "a" * 300, "--max-new-tokens", 20)
    assert len(out.splitlines()) == 3 and "left out: 1." in err and "leaves no room" in status


def test_the_flags_that_a_short_cache_names_are_taken(chat, command, tiny):
    status, *_ = chat(tiny[0], "", "--kv-cache-memory-bytes", 1)
    named = re.findall(r"--[a-z-]+", status)
    assert "cache holds 0 tokens" in status and len(named) > 1
    assert set(named) <= set(command("chat", "--help")[1].split())


def test_reasoning_stays_out_of_a_pipe(chat, tmp_path):
    _, tokenizer = save_chat_model(tmp_path, family_tokenizer("qwen3"))
    with scripted(tokenizer, lambda prompt: "<think>\nHm.\n</think>\n\nYes."):
        _, out, err = chat(tmp_path, "Well?")
    assert out == "Yes.\n" and "\nHm.\n" in err


def test_both_commands_sample_alike_and_generate_is_greedy_without_flags(chat, command, tiny):
    def generate(*flags):
        return command("generate", tiny[0], "Hi", "--device", "cpu", "--max-new-tokens", 9, *flags)

    flags = "--seed", 1, "--temperature", 2, "--top-p", 0.9, "--system", "Be brief"
    sampled, greedy = generate(*flags)[1], generate("--system", "Be brief")[1]
    assert sampled == chat(tiny[0], "Hi", "--max-new-tokens", 9, *flags)[1] != greedy
    assert generate(*flags, "--top-k", 1)[1] == greedy
    assert generate("--temperature", "nan")[0] == 2


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_at_a_terminal_lines_are_edited_and_ctrl_c_ends_only_the_answer(
    cpu_kernels, monkeypatch, tiny, ranks
):
    ours, theirs = pty.openpty()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        return seen

    monkeypatch.setenv("TERM", "xterm")
    command = [*MOEFUSE, "chat", tiny[0], "--device=cpu", "--max-model-len=999", "-tp", str(ranks)]
    with start_process(*command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            for _ in range(2):
                read_until(b">>> ")
                os.write(ours, b"Hi\n")
                read_until(b"Hi\r\n")
                assert os.read(ours, 1)
                process.send_signal(signal.SIGINT)
            assert b"Answer:" not in read_until(b">>> ")
            os.write(ours, b"/help\n")
            assert b"/clear starts afresh" in read_until(b">>> ")
            os.write(ours, b"\x1b[200~a\n" + b"b" * 1000 + b"\x1b[201~\n")
            assert b"Answer:" not in read_until(b"leaves no room")  # "a" was no turn of its own
            read_until(b">>> ")
            os.write(ours, b"exit\x01/\n")  # Ctrl-A goes to the start of the line
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
