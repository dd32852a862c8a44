"""The checkpoints that the tests load, and ways to write or alter one."""

import json
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

FIXTURES = Path(__file__).with_name("checkpoints")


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
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def add_tokenizer(folder, size, **settings):
    """One whose word for the id 5 is w5."""
    tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _words(fields, order=range(8)):
    """Eight 4-bit fields along the last axis in each word, by arithmetic alone."""
    runs = fields.long().unflatten(-1, (-1, 8))
    words = sum(runs[..., source] * 16**place for place, source in enumerate(order))
    return (words - (words >= 2**31) * 2**32).int().contiguous()


def random_packed(method, rows, columns, group_size):
    """A linear layer's tensors as AutoAWQ or GPTQ writes them, and its values [out, in]."""
    group = torch.arange(columns) // group_size
    codes, zeros = torch.randint(16, (columns, rows)), torch.randint(6, 10, (group[-1] + 1, rows))
    scales = ((torch.rand(zeros.shape) + 0.5) / (5 * columns**0.5)).half()
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": _words(codes, order), "qzeros": _words(zeros, order)}
    else:
        parts = {"qweight": _words(codes.T).T.contiguous(), "qzeros": _words(zeros - 1)}
        parts["g_idx"] = group.int()
    return parts | {"scales": scales}, ((codes - zeros[group]) * scales[group].float()).T
