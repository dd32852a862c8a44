"""Runs the main job with an installed moefuse. Needs no package that moefuse does not bring.

From a folder that holds a copy of tests/ and no sources: python -m tests.installed.check_generate
"""

import importlib.metadata
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import moefuse
from tests.support.checkpoint_files import FIXTURES, add_tokenizer, copy_of, expected


def check_package():
    home = Path(moefuse.__file__).parent
    assert home.parent.samefile(sysconfig.get_path("platlib")), f"moefuse is taken from {home}"
    assert (home / "py.typed").is_file()
    assert (home / "backends/gpu/hopper/device/grouped_gemm.cuh").is_file()
    (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="moefuse")
    assert callable(plugin.load())

    from moefuse.backends.cpu import _core

    assert _core.is_threaded, "the core was built without OpenMP"


def check_answer(scratch):
    """The first token must be the best in the logits that came with the checkpoint."""
    folder = copy_of(FIXTURES / "gptq_qwen2_moe_4b", scratch)
    add_tokenizer(folder, 256)
    ids, logits = expected(folder)
    command = Path(sysconfig.get_path("scripts"), "moefuse")
    prompt = " ".join(f"w{id}" for id in ids[0].tolist())
    flags = "--max-new-tokens=4", "--device=cpu", "--activation-dtype=float"
    answer = subprocess.check_output([command, "generate", folder, prompt, *flags], text=True)
    assert answer.split()[0] == f"w{logits[0, -1].argmax()}", answer
    version = subprocess.check_output([command, "--version"], text=True)
    assert version.split() == ["moefuse", importlib.metadata.version("moefuse")]


if __name__ == "__main__":
    check_package()
    with tempfile.TemporaryDirectory() as scratch:
        check_answer(Path(scratch))
