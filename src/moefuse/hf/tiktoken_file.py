"""Kimi's tokenizer, which comes as a tiktoken.model and code. The code is never run."""

import base64
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from moefuse.checkpoints import CheckpointError
from moefuse.checkpoints.sources.folder import TIKTOKEN_FILE, read_json, refuse_pointer

# The file holds ranks alone. These three facts of Kimi's are in its code.
_CLASS, _SPECIAL_IDS = "TikTokenTokenizer", 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PIECES = (
    r"\p{Han}+",
    *(
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def load(folder: Path) -> Any:
    """None unless that file is the folder's only vocabulary."""
    if not (folder / TIKTOKEN_FILE).is_file() or (folder / "tokenizer.json").is_file():
        return None
    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") != _CLASS:
        raise CheckpointError(
            f"{TIKTOKEN_FILE} does not say how text is split, which is known only for the "
            f"tokenizer_class {_CLASS}; add a tokenizer.json"
        )
    backend = _Converter(str(folder / TIKTOKEN_FILE), "|".join(_PIECES)).converted()
    first, named = backend.get_vocab_size(), settings.get("added_tokens_decoder") or {}
    for id in range(first, first + _SPECIAL_IDS):
        token = named.get(str(id), {"content": f"<|reserved_token_{id}|>"})
        is_special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], special=is_special, normalized=False)])
    with tempfile.TemporaryDirectory() as view:  # where it sees that file, transformers reads it
        for path in folder.iterdir():
            if path.name not in (TIKTOKEN_FILE, "tokenizer.json"):
                Path(view, path.name).symlink_to(path.absolute())
        backend.save(f"{view}/tokenizer.json")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(view, trust_remote_code=False)
    if len(tokenizer) != first + _SPECIAL_IDS:  # transformers makes up ids for what it lacks
        raise CheckpointError(
            f"tokenizer_config.json's added_tokens_decoder must give each special token its own "
            f"id, among the {_SPECIAL_IDS} that follow the {first} of {TIKTOKEN_FILE}"
        )
    return tokenizer


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Each line has a token's bytes in base64, and its rank."""
        path = Path(tiktoken_url)
        refuse_pointer(path, data := path.read_bytes())
        try:
            pairs = (line.split() for line in data.splitlines() if line)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError as error:
            raise CheckpointError(f"{TIKTOKEN_FILE} is damaged: {error}") from error
        has_bytes = all(bytes([byte]) in ranks for byte in range(256))
        if not has_bytes or sorted(ranks.values()) != list(range(len(ranks))):
            raise CheckpointError(f"{TIKTOKEN_FILE} lacks some tokens; download it again")
        return ranks
