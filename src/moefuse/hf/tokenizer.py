"""A checkpoint's tokenizer, and text on its way in and out."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, TextStreamer

from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.folder import (
    TOKENIZER_FILES,
    copy_unmarked,
    is_marked,
    read_json,
    refuse_pointer,
)
from moefuse.hf import configs

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary transformers would make an empty tokenizer.
    if not any((checkpoint.folder / name).is_file() for name in _VOCABULARY_FILES):
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer.json; copy it from the original model"
        )
    config = configs.model_config(checkpoint)
    with _without_marks(checkpoint.folder) as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            _name_a_damaged_file(checkpoint.folder)
            raise CheckpointError(
                f"the tokenizer of {checkpoint.name} cannot be read: {one_line(error)}"
            ) from error
    tokenizer.name_or_path = str(checkpoint.folder)
    if isinstance(tokenizer.chat_template, str):  # a mark may have been pasted into the JSON
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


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
            refuse_pointer(path, path.read_bytes())


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    """As a user's message, if the tokenizer has a chat template."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # as argv keeps bad bytes
        raise ValueError("the prompt is not valid UTF-8")
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        try:
            ids = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            raise CheckpointError(
                f"the chat template of {tokenizer.name_or_path} fails: {one_line(error)}"
            ) from error
    else:
        ids = tokenizer(prompt).input_ids
    if not ids:
        raise ValueError("the prompt is empty")
    return ids


class TextStream(TextStreamer):
    """Turns tokens into text for `write`, never splitting a character. `end` gives the rest."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._write = write

    def take(self, token: int) -> None:
        self.put(torch.tensor([token]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)
