"""Whatever a checkpoint's maker typed, no control character of it reaches the terminal."""

import logging
import sys
import warnings

import pytest
import torch

from tests.support.checkpoint_files import FIXTURES, change_config, change_tensors, copy_of

CONTROLS, ESCAPED = "\x1b[2J\x9b\x07\u202e", r"\x1b[2J\x9b\x07\u202e"


@pytest.fixture
def folder(tmp_path):
    return copy_of(FIXTURES / "gptq_qwen2_moe_4b", tmp_path)


def test_in_a_librarys_warning(command, folder):
    change_tensors(folder, lambda it: it.update({f"visual.{CONTROLS}": torch.ones(1)}))
    with pytest.warns(UserWarning, match="only the language model") as caught:
        command("inspect", folder)
    assert ESCAPED in str(caught.pop(UserWarning).message)


def test_in_an_error_or_its_traceback(command, folder, monkeypatch, capsys):
    change_config(folder, lambda it: it.update(rope_parameters={"rope_type": CONTROLS}))
    assert "\x1b" not in command("inspect", folder)[0]
    monkeypatch.setenv("MOEFUSE_TRACEBACK", "1")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(Exception, match="is not known") as error:
        command("inspect", folder)
    error.value.__cause__ = ValueError(CONTROLS)
    sys.excepthook(error.type, error.value, error.tb)
    assert f"ValueError: {ESCAPED}\n" in capsys.readouterr().err


def test_in_what_other_libraries_say(command, caplog):
    command("--version")
    logging.getLogger("other").warning("found %s", CONTROLS)
    assert caplog.messages == [f"found {ESCAPED}"]
    assert ESCAPED in warnings.formatwarning(CONTROLS, UserWarning, "", 1)


def test_in_a_summary(command, folder):
    status, out, _ = command("inspect", folder.rename(folder.with_name(CONTROLS)))
    assert (status, ESCAPED in out) == (0, True)
