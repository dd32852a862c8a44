"""A checkpoint's tokenizer, and text on its way in and out."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoTokenizer, TextStreamer

from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.engines import configs

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary transformers would make an empty tokenizer.
    if not any((checkpoint.folder / name).is_file() for name in _VOCABULARY_FILES):
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer.json; copy it from the original model"
        )
    config = configs.model_config(checkpoint)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(
            f"the tokenizer of {checkpoint.name} cannot be read: {one_line(error)}"
        ) from error
    if isinstance(tokenizer.chat_template, str):  # or a byte-order mark would start every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    """As a user's message, if the tokenizer has a chat template."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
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
