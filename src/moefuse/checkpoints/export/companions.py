"""The files that go with a model's weights: tokenizer, chat templates, settings and licence."""

from fnmatch import fnmatchcase
from pathlib import Path

from moefuse.checkpoints.checkpoint import Checkpoint
from moefuse.checkpoints.sources.folder import TOKENIZER_FILES, checked_path, copy_unmarked

TEMPLATES = "additional_chat_templates"
# Readers look for these by name, so one that an older checkpoint left would be read with the new.
STANDARD = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_PATTERNS = (
    *STANDARD,
    *TOKENIZER_FILES,
    "*tokenizer*.json",
    "tokenization_*.py",  # which tokenizer_config.json may name; moefuse never runs it
    "tekken*.json",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*processor_config.json",
    "LICEN[CS]E*",
    "NOTICE*",
)


def is_companion(file: str) -> bool:
    """By its path in the checkpoint."""
    folder, _, name = file.rpartition("/")
    if folder:
        return folder == TEMPLATES and name.endswith(".jinja")
    return not name.startswith(".") and any(fnmatchcase(name, each) for each in _PATTERNS)


def copy_companions(source: Checkpoint, target: Path) -> None:
    """A link that leads out of the source is refused: what is written is often published."""
    source.fetch(is_companion)
    folder = source.folder
    checked_path(folder, "config.json")  # its fields are copied too
    for path in (*folder.glob("*"), *folder.glob(f"{TEMPLATES}/*")):
        if is_companion(file := path.relative_to(folder).as_posix()) and not path.is_dir():
            (target / file).parent.mkdir(exist_ok=True)
            copy_unmarked(checked_path(folder, file), target / file)
