"""The decode loop behind `moefuse generate`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last

    @property
    def tokens_per_second(self) -> float | None:
        return (len(self.ids) - 1) / self.decode_seconds if len(self.ids) > 1 else None


class _Streamer(TextStreamer):
    """Hands on whole characters, and notes when each token came."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write
        self.times: list[float] = []  # the prompt's comes first

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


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


def complete(
    model: Any,
    tokenizer: Any,
    prompt_ids: list[int],
    write: Callable[[str], None],
    *,
    max_new_tokens: int,
    min_new_tokens: int | None = None,
) -> Completion:
    """Decode greedily, giving the text to `write` as it comes."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(prompt_ids) >= vocabulary:
        raise ValueError(
            f"the tokenizer gave the id {max(prompt_ids)}, but the model has {vocabulary} tokens"
        )
    ids = torch.tensor([prompt_ids], device=model.device)
    streamer = _Streamer(tokenizer, write)
    with torch.inference_mode():
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=streamer,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            # Whatever the checkpoint was saved with: quantizers often leave the cache switched off.
            max_length=None,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=False,
        )
    start, first, last = streamer.times[0], streamer.times[1], streamer.times[-1]
    return Completion(output[0, len(prompt_ids) :].tolist(), first - start, last - first)
