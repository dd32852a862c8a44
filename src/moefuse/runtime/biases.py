"""What is added to a sequence's next logits, given its tokens so far."""

import math
from collections.abc import Mapping

from moefuse.runtime.sequence import Chunk


def next_bias(chunk: Chunk) -> Mapping[int, float]:
    request, tokens = chunk.sequence.request, chunk.sequence.tokens
    sampling, answered = request.sampling, chunk.end - len(request.prompt)
    bias = dict(sampling.logit_bias)
    for (*before, token), amount in sampling.sequence_bias.items():
        if tokens[-len(before) :] == before:
            bias[token] = bias.get(token, 0) + amount
    banned = _repeating(tokens, sampling.no_repeat_ngram_size)
    if answered == 0:
        banned += sampling.begin_suppress_tokens
    if answered < request.min_tokens:
        banned += request.ends
    return bias | dict.fromkeys(banned, -math.inf)


def _repeating(tokens: list[int], size: int) -> list[int]:
    """The tokens that would end a run of `size` which has already occurred."""
    if not 0 < size <= len(tokens):
        return []
    if size == 1:
        return list(tokens)
    begun, last = tokens[1 - size :], tokens[-1]
    places = (at for at in range(size - 1, len(tokens)) if tokens[at - 1] == last)
    return [tokens[at] for at in places if tokens[at + 1 - size : at] == begun]
