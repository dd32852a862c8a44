"""`moefuse quantize`: what it copies, what it replaces, and what is left when it is stopped."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import sys

import pytest
import torch

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.export import destination, output_folder
from tests.support import mock_hub
from tests.support.checkpoint_files import FIXTURES, change_tensors
from tests.support.models import save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")

STAGING = ".moefuse-partial"
COMPANIONS = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model.v3", "special_tokens_map.json"),
    *("vocab.json", "merges.txt", "tiktoken.model", "qwen.tiktoken", "tekken.json", "spiece.model"),
    *("tokenization_kimi.py", "chat_template.jinja", "chat_template.json", "LICENSE.md", "NOTICE"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "additional_chat_templates/tool_use.jinja",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "llama", num_hidden_layers=1)
    return folder


@pytest.fixture
def source(model, tmp_path):
    return shutil.copytree(model, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def quantize(command, source, out):
    """Gives the exit status, or the message."""
    return lambda *flags: command("quantize", source, out, "--device", "cpu", *flags)[0]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fill(folder, names):
    """Each file with a text of its own."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({folder.name: name}))
    return {name: (folder / name).read_bytes() for name in names}


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_every_tokenizer_file_and_template_is_copied(
    command, source, out, tmp_path, monkeypatch, place
):
    wanted = fill(source, COMPANIONS)
    others = fill(source, ["README.md", "modeling_llama.py", "original/tokenizer.model", ".env"])
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(source)
        name = mock_hub.HUB_ID if place == "hub" else source
        assert command("quantize", name, out, "--device", "cpu")[0] == 0
    assert wanted.items() <= contents(out).items()
    assert not others.keys() & contents(out).keys()
    assert not any(path.is_symlink() for path in out.rglob("*"))


@pytest.mark.parametrize(
    "name", ["LICENSE.md", "tokenizer.model", "config.json", "additional_chat_templates"]
)
def test_a_link_out_of_the_source_is_refused(quantize, source, out, tmp_path, name):
    fill(source, [*COMPANIONS[-1:], "LICENSE.md", "tokenizer.model"])
    (source / name).rename(tmp_path / "private")
    (source / name).symlink_to(tmp_path / "private")
    assert f"{source / name}" in quantize()
    assert not out.exists()


def test_a_link_within_the_source_is_copied_as_a_file(quantize, source, out):
    text = fill(source, ["legal/terms"])["legal/terms"]
    (source / "LICENSE").symlink_to("legal/terms")
    assert quantize() == 0
    assert (out / "LICENSE").read_bytes() == text and not (out / "LICENSE").is_symlink()


def test_a_pointer_in_place_of_the_tokenizer_is_refused(quantize, source):
    (source / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in quantize()


def test_overwriting_takes_all_of_the_old_checkpoint_and_nothing_else(
    command, quantize, source, out
):
    assert quantize() == 0
    fresh = contents(out)
    shard = "model.safetensors-00001-of-00001.safetensors"
    (out / "model.safetensors").rename(out / shard)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    fill(out, ["tekken.json", "processor_config.json", "quantize_config.json", COMPANIONS[-1]])
    mine = fill(out, ["notes.txt", "lora.safetensors", "vocab.py", "LICENSE", "a/config.json"])
    before = contents(out)
    assert "--overwrite" in quantize()
    assert contents(out) == before
    assert "own folder" in command("quantize", source, source, "--overwrite")[0]
    assert quantize("--overwrite") == 0
    assert contents(out) == fresh | mine


@pytest.mark.parametrize(
    "names",
    [["config.json", "vocab.json"], ["config.json", "model.safetensors"], ["notes.txt"], [".env"]],
)
def test_a_folder_without_a_checkpoint_is_never_overwritten(quantize, out, names):
    before = fill(out, names)
    assert "holds no checkpoint" in quantize("--overwrite")
    assert contents(out) == before


def test_a_models_config_without_weights_is_no_checkpoint(quantize, source, out):
    out.mkdir()
    shutil.copy(source / "config.json", out)
    assert "holds no checkpoint" in quantize("--overwrite")


def test_a_new_volume_counts_as_empty(quantize, out):
    (out / "lost+found").mkdir(parents=True)
    assert quantize() == 0


@pytest.mark.parametrize("name", ["LICENSE/mine", "additional_chat_templates/notes.txt"])
def test_a_users_folder_in_the_way_is_refused(quantize, source, out, name):
    assert quantize() == 0
    fill(source, ["LICENSE"])
    fill(out, [name])
    before = contents(out)
    assert "in the way" in quantize("--overwrite")
    assert contents(out) == before


def test_a_link_in_the_folder_is_replaced_and_not_followed(quantize, source, out, tmp_path):
    assert quantize() == 0
    names = ["LICENSE", COMPANIONS[-1]]
    theirs, new = fill(tmp_path / "theirs", names), fill(source, names)
    for path in (tmp_path / "theirs").iterdir():
        (out / path.name).symlink_to(path)
    assert quantize("--overwrite") == 0
    assert contents(tmp_path / "theirs") == theirs
    assert new.items() <= contents(out).items()


def test_an_empty_name_is_refused(command, source, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    assert "OUT is empty" in command("quantize", source, "", "--overwrite")[0]
    assert not contents(out)


def test_a_folder_that_fills_meanwhile_is_not_overwritten(source, out):
    with pytest.raises(ValueError, match="--overwrite"), output_folder.writing(out) as output:
        shutil.copytree(source, out, dirs_exist_ok=True)
        output.finish({})
    assert contents(out) == contents(source)


def test_a_bad_weight_leaves_the_folder_as_it_was(quantize, source, out):
    assert quantize() == 0
    before, name = contents(out), "model.layers.0.mlp.up_proj.weight"
    change_tensors(source, lambda tensors: tensors[name][0].fill_(torch.inf))
    assert name in quantize("--overwrite")
    assert contents(out) == before


def test_a_quantized_checkpoint_is_refused(command, out):
    assert "already quantized" in command("quantize", FIXTURES / "gptq_qwen2_moe_4b", out)[0]
    assert not out.exists()


def test_an_interruption_leaves_nothing(out):
    with pytest.raises(KeyboardInterrupt), output_folder.writing(out) as output:
        output.add({"weight": torch.ones(4)})
        with pytest.raises(ValueError, match="another process"), output_folder.writing(out):
            pass
        raise KeyboardInterrupt
    assert not out.exists()


class Operations:
    """Calls `before` ahead of each file operation, which Python's audit events announce."""

    EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.listdir")
    before = None

    def __call__(self, event, arguments):
        if self.before is not None and event in self.EVENTS:
            before, self.before = self.before, None  # its own operations do not count
            try:
                before()
            finally:
                self.before = before

    @contextlib.contextmanager
    def calling(self, before):
        self.before = before
        try:
            yield
        finally:
            self.before = None


@pytest.fixture(scope="session")
def operations():
    sys.addaudithook(hook := Operations())  # for good: a hook cannot be removed
    return hook


@pytest.fixture
def write(source, monkeypatch):
    """The command's steps, with a tensor in each shard and no model to quantize."""
    monkeypatch.setattr(output_folder, "SHARD_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it only waits
    fill(source, ["LICENSE", COMPANIONS[-1]])
    checkpoint = Checkpoint(source, None)

    def run(folder):
        destination.prepare_destination(folder, True)
        with output_folder.writing(folder, True) as output:
            output.copy_companions(checkpoint)
            for name in "ab":
                output.add({name: torch.ones(4)})
            output.finish({"model_type": "new"})

    return run


@pytest.fixture(params=["checkpoint", "empty"])
def old_and_new(request, write, model, out, tmp_path):
    """OUT's contents before and after a run that succeeds."""
    out.mkdir()
    if request.param == "checkpoint":
        shutil.copytree(model, out, dirs_exist_ok=True)
        fill(out, ["model.safetensors", "notes.txt", "LICENSE", "tekken.json", COMPANIONS[-1]])
    write(done := shutil.copytree(out, tmp_path / "done"))
    assert b"new" in contents(done)["config.json"]
    return contents(out), contents(done)


def assert_whole_or_restored(folder, old_and_new):
    def shown():
        return {name: data for name, data in contents(folder).items() if STAGING not in name}

    if (folder / "config.json").exists():  # a reader would take it
        assert shown() in old_and_new
    with contextlib.suppress(ValueError):  # restored even by a run that is then refused
        destination.prepare_destination(folder, False)
    assert shown() in old_and_new


@pytest.mark.parametrize(
    ("error", "lasts"),
    [
        (OSError(errno.EIO, "failed"), False),
        (OSError(errno.EIO, "failed"), True),
        (KeyboardInterrupt(), False),
    ],
    ids=["error", "disk gone", "ctrl-c"],
)
def test_a_failure_at_any_operation_loses_nothing(
    operations, write, old_and_new, out, tmp_path, error, lasts
):
    for failing in itertools.count():
        folder, count = shutil.copytree(out, tmp_path / str(failing)), itertools.count()

        def fail(failing=failing, count=count):
            if (number := next(count)) == failing or (lasts and number > failing):
                raise error

        reported = type(error), moefuse.CheckpointError, ValueError
        with contextlib.suppress(*reported), operations.calling(fail):
            write(folder)
        if not lasts and old_and_new[0]:
            assert (folder / "config.json").exists()
        assert_whole_or_restored(folder, old_and_new)
        if next(count) <= failing:
            break
    assert failing > 40


def states_passed(operations, run, folder):
    """A copy of the folder in each state in which a kill, which runs no handler, could leave it."""
    states = {}

    def keep():
        state = frozenset(contents(folder).items()), frozenset(folder.rglob("*"))
        if state not in states:
            states[state] = shutil.copytree(folder, f"{folder}-{len(states)}")

    with operations.calling(keep):
        run(folder)
    return [type(folder)(copy) for copy in states.values()]


def test_a_kill_at_any_operation_loses_nothing(operations, write, old_and_new, out):
    states = states_passed(operations, write, out)
    assert len(states) > 20
    # The run that restores may be killed in turn. It has most to do just before the commit.
    last = [state for state in states if not (state / "config.json").exists()][-1]
    with pytest.raises(moefuse.CheckpointError, match="has not finished"):
        Checkpoint(last, None)
    states += states_passed(operations, write, last)
    for state in states:
        assert_whole_or_restored(state, old_and_new)
        write(state)
        assert contents(state) == old_and_new[1] and not (state / STAGING).exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_command_restores_after_a_real_kill_even_without_its_source(command, quantize, out):
    assert quantize() == 0
    before = contents(out)
    if (child := os.fork()) == 0:
        try:
            sys.addaudithook(
                lambda event, arguments: (
                    event == "os.rename"
                    and str(arguments[1]) == str(out / "config.json")
                    and os.kill(os.getpid(), signal.SIGKILL)
                )
            )
            with output_folder.writing(out, True) as output:
                output.finish({})
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert not (out / "config.json").exists()
    assert "neither a folder" in command("quantize", out / "absent", out, "--overwrite")[0]
    assert before.items() <= contents(out).items()
