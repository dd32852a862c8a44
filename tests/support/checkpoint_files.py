"""The checkpoints that the tests load, and ways to write or alter one."""

import json
import os
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

FIXTURES = Path(__file__).parents[1] / "fixtures"


def all_checkpoints():
    """The fixtures, and those in the folder that MOEFUSE_TEST_CHECKPOINTS names."""
    roots = [FIXTURES, *map(Path, filter(None, [os.environ.get("MOEFUSE_TEST_CHECKPOINTS")]))]
    found = {}
    for root in reversed(roots):
        folders = [path.parent for path in root.glob("*/expected.safetensors")]
        assert folders, f"{root} holds no checkpoint with expected logits"
        found |= {folder.name: folder for folder in folders}
    return [found[name] for name in sorted(found)]


def copy_of(source, parent):
    """A writable copy, whatever the source's permissions."""
    folder = parent / source.name
    folder.mkdir()
    for path in source.iterdir():
        shutil.copyfile(path, folder / path.name)
    return folder


def expected(folder):
    stored = load_file(folder / "expected.safetensors")
    return stored["input_ids"], stored["logits"]


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, change):
    """Shards become one file."""
    tensors = {}
    for path in sorted(folder.glob("model-*.safetensors")) or [folder / "model.safetensors"]:
        tensors |= {name: each.clone() for name, each in load_file(path).items()}
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def add_tokenizer(folder, size, **settings):
    """One whose word for the id 5 is w5."""
    tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def float32_limit(folder):
    """auto-round decodes FP8 in bfloat16, so the logits that it gives carry that rounding."""
    scheme = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    return 0.01 if "autoround_version" in scheme and scheme["quant_method"] == "fp8" else 1e-4
