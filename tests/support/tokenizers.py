"""Small tokenizers of both common kinds, and folders that hold one without any weights."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moefuse.checkpoints import Checkpoint
from moefuse.hf.text import Codec

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'fail' %}{{ raise_exception('no') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening | default('') }}{% endif %}"
)


def byte_tokenizer():
    """A token for each byte, so that random answers are full of split characters."""
    vocabulary = {piece: id for id, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=TEMPLATE
    )


def piece_tokenizer():
    """As Mixtral's: a text's first space is dropped, and unknown characters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def codec_of(folder, tokenizer=None, **generation):
    """Of what the folder holds, once it has this tokenizer and generation config."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if not (folder / "config.json").exists():
        config = {"model_type": "qwen3_moe", "vocab_size": 300}
        (folder / "config.json").write_text(json.dumps(config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return Codec(Checkpoint(folder, None))
