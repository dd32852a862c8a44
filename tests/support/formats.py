"""Byte tokenizers with a real chat template, and with the markers that its model has as tokens."""

import re
from pathlib import Path

from tests.support.tokenizers import byte_tokenizer

TEMPLATES = Path(__file__).parents[1] / "hf/text/templates"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = r'<\|[a-z_"]+\|?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]'
_UNFLAGGED = rf"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<{_BAR}\w[^>'\"D]*{_BAR}>"
_UNFLAGGED += f"|{_BAR}DSML{_BAR}"


def family_tokenizer(name):
    tokenizer, source = byte_tokenizer(), (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    special = re.findall(_SPECIAL, source) + ["<|constrain|>"] * (name == "gpt-oss")
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_UNFLAGGED, source))))
    tokenizer.chat_template = source
    return tokenizer
