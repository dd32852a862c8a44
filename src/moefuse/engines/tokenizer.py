"""A checkpoint's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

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
        return AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        raise CheckpointError(
            f"the tokenizer of {checkpoint.name} cannot be read: {one_line(error)}"
        ) from error
