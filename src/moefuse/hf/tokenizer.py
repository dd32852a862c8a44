"""A checkpoint's tokenizer."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from moefuse import progress
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.sources.folder import (
    TIKTOKEN_FILE,
    TOKENIZER_FILES,
    copy_unmarked,
    is_marked,
    read_json,
    refuse_pointer,
)
from moefuse.hf import configs, tiktoken_file

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", TIKTOKEN_FILE)
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")


@progress.stage("Loading the tokenizer")
def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary transformers would make an empty tokenizer.
    if (home := next(filter(_has_vocabulary, checkpoint.text_folders), None)) is None:
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer.json; copy it from the original model"
        )
    config, adapter = configs.model_config(checkpoint), checkpoint.adapter
    with _without_marks(home) as folder:
        try:
            # Where mistral-common is installed, it would take the template's place.
            tokenizer = tiktoken_file.load(folder) or AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            _name_a_damaged_file(home)
            name = adapter.name if adapter and home == adapter.folder else checkpoint.name
            raise CheckpointError(
                f"the tokenizer of {name} cannot be read: {one_line(error)}"
            ) from error
    if adapter and home != adapter.folder:
        _refuse_other_tokens(adapter.folder, tokenizer)
    tokenizer.model_max_length = sys.maxsize  # the model's limit counts, and this may be anything
    tokenizer.name_or_path = str(home)
    return tokenizer


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def _refuse_other_tokens(adapter: Path, tokenizer: Any) -> None:
    """Settings without their vocabulary cannot be loaded, so they must agree with the model's."""
    for path in filter(Path.is_file, (adapter / name for name in _SETTINGS_FILES)):
        settings = read_json(path)
        for key in "bos_token", "eos_token", "response_template":
            given = settings.get(key)
            given = given.get("content", given) if isinstance(given, dict) else given
            if given not in (None, getattr(tokenizer, key, None)):
                raise CheckpointError(
                    f"{path} has another {key} than the model's, but no tokenizer.json beside it; "
                    "save the whole tokenizer with the adapter"
                )


@contextlib.contextmanager
def _without_marks(folder: Path) -> Iterator[Path]:
    """transformers reads plain UTF-8 only, so it gets a view of the folder in which all is that."""
    marked = set(filter(is_marked, folder.iterdir()))
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path in marked:
                copy_unmarked(path, Path(view, path.name))
            else:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def _name_a_damaged_file(folder: Path) -> None:
    for path in sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        if path.suffix == ".json":
            read_json(path)
        elif path.is_file():
            refuse_pointer(path, data := path.read_bytes())
            is_utf8 = data.decode(errors="ignore").encode() == data
            is_converted = path.parent == folder and is_marked(path)
            if path.suffix == ".jinja" and not (is_utf8 or is_converted):
                raise CheckpointError(f"{path} is not UTF-8 text")
