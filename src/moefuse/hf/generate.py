"""The loop of an ordinary greedy or sampled `model.generate`, run by the engine.

transformers has by then read the generation config, and made its logits processors and criteria.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from moefuse.distributed import lockstep
from moefuse.hf import internals, planning
from moefuse.runtime import memory, sizing
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Failure, Request, Sampling
from moefuse.runtime.runners import Runner
from moefuse.spec import Shard, Unsupported

# Each processor that the sampler has, in its order, with the setting that both call by one name.
_SETTINGS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_IDLE_PROCESSORS = (transformers.LogitNormalization,)
_MINIMUMS = transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor
_ENGINES_OWN = transformers.MaxLengthCriteria, transformers.EosTokenCriteria
_RUN_ON_HOST = transformers.StopStringCriteria, transformers.MaxTimeCriteria
_LEAST_CONTEXT = 512  # a kept engine's is a power of two, so that most calls find their graphs
_MOST_KEPT_BYTES = 2 << 30  # of cache, between calls


class Engines:
    """A model's, kept from call to call. A call that finds none idle makes another."""

    def __init__(self, model: Any) -> None:
        runner = planning.pick_runner(model, batches=False)
        self._idle: list[tuple[Runner, Engine | None]] = [(runner, None)]

    @contextlib.contextmanager
    def borrow(self, model: Any, tokens: int, sequences: int) -> Iterator[Engine]:
        try:
            runner, engine = self._idle.pop()
        except IndexError:
            runner, engine = planning.pick_runner(model, batches=False), None
        shard, sequences = lockstep.shard_of(model), min(sequences, sizing.MOST_SEQUENCES)
        try:
            if sequences > 1 and not runner.layout.batches:
                raise Unsupported("the engine takes this model's sequences one at a time")
            old = engine.sizes if engine else None
            if old is None or old.max_model_len < tokens or old.max_num_seqs < sequences:
                engine = None  # even if the new one cannot be made, since the cache is the runner's
                engine = Engine(runner, _sizes(runner, tokens, sequences, old, shard), shard)
            assert engine is not None
            yield engine
        finally:
            if engine is not None:
                engine.clear()
            if engine is None or not _is_kept(runner, engine.sizes):
                Engine(runner, sizing.for_one(runner.layout, 1, 1, False), shard)
                engine = None
            self._idle.append((runner, engine))


def _is_kept(runner: Runner, sizes: CacheSizes) -> bool:
    return runner.uses_graphs and sizing.cache_bytes(runner.layout, sizes) <= _MOST_KEPT_BYTES


def _sizes(
    runner: Runner, tokens: int, sequences: int, old: CacheSizes | None, shard: Shard
) -> CacheSizes:
    """Enough for earlier calls too, if that can be kept."""
    wanted = max(_LEAST_CONTEXT, 1 << (tokens - 1).bit_length())
    try:
        if old is not None:
            most = max(wanted, old.max_model_len), max(sequences, old.max_num_seqs)
            if _is_kept(runner, both := sizing.for_call(runner, tokens, *most, shard)):
                return both
        return sizing.for_call(runner, tokens, wanted, sequences, shard)
    except memory.NotEnoughMemory:  # the answer may well end sooner
        way_out = "; load the model with that max_model_len" * (runner.expert_cache is not None)
        raise Unsupported(f"a cache of {tokens} tokens does not fit{way_out}") from None


def requests_for(
    model: Any, ids: Tensor, mask: Tensor | None, processors: Any, criteria: Any, config: Any
) -> list[Request]:
    """One for each row. Raises `Unsupported` if the engine would not give what was asked for."""
    if config.return_dict_in_generate:
        raise Unsupported("return_dict_in_generate is set")
    if config.cache_implementation not in (None, "dynamic"):
        raise Unsupported(f"cache_implementation is {config.cache_implementation!r}")
    if criteria.max_length is None or not ids.numel():
        raise Unsupported("the call has no prompt or no max_length")
    ends = frozenset(
        token
        for each in criteria
        if type(each) is transformers.EosTokenCriteria
        for token in each.eos_token_id.flatten().tolist()
    )
    if ends and len(ids) > 1 and internals.padding_token(config) is None:
        raise Unsupported("there is an end token, but none for padding")
    vocabulary = model.get_input_embeddings().num_embeddings
    ends = frozenset(token for token in ends if 0 <= token < vocabulary)
    sampling, min_tokens = _sampling(processors, config, ids.shape[1], vocabulary)
    prompts, count = _prompts(ids, mask), max(1, criteria.max_length - ids.shape[1])
    # So `torch.manual_seed` fixes the draws. A greedy call leaves the generator alone.
    seed = int(torch.randint(1 << 62, (), device="cpu")) if config.do_sample else 0
    return [
        Request(
            row, prompt, count, ends, replace(sampling, seed=f"{seed}/{row}"), min_tokens=min_tokens
        )
        for row, prompt in enumerate(prompts)
    ]


def _prompts(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return ids.tolist()
    if mask.shape != ids.shape:
        raise Unsupported("attention_mask is not shaped like input_ids")
    kept = mask.cpu().bool()
    if not kept[:, -1].all() or (kept[:, :-1] > kept[:, 1:]).any():
        raise Unsupported("the batch is not padded on the left")
    return [row[-count:] for row, count in zip(ids.tolist(), kept.sum(1).tolist(), strict=True)]


def _sampling(processors: Any, config: Any, length: int, vocabulary: int) -> tuple[Sampling, int]:
    """And the fewest tokens in an answer. Only what transformers made of the config is known."""
    fields: dict[str, Any] = {"temperature": float(bool(config.do_sample))}
    min_tokens = 0
    for each in processors:
        kind = type(each)
        if (
            kind in _SETTINGS
            and config.do_sample
            and each.__dict__.get("min_tokens_to_keep", 1) == 1
        ):
            fields[_SETTINGS[kind]] = getattr(each, _SETTINGS[kind])
        elif kind is transformers.RepetitionPenaltyLogitsProcessor:
            fields["repetition_penalty"] = each.penalty
        elif kind is transformers.SuppressTokensLogitsProcessor:
            banned = (token for token in each.suppress_tokens.tolist() if 0 <= token < vocabulary)
            fields["logit_bias"] = dict.fromkeys(banned, -math.inf)
        elif kind in _MINIMUMS:
            least = getattr(each, "min_new_tokens", None) or each.min_length - length
            min_tokens = max(min_tokens, least)
        elif kind not in _IDLE_PROCESSORS:
            raise Unsupported(f"the engine's sampler has no {kind.__name__}")
    return Sampling(**fields), min_tokens


def run(
    engine: Engine, requests: list[Request], ids: Tensor, criteria: Any, config: Any, streamer: Any
) -> Tensor:
    """As in transformers, all rows get their next token together, and an ended one gets padding."""
    others = type(criteria)(each for each in criteria if type(each) not in _ENGINES_OWN)
    # On a GPU they would wait for the step in flight, but a program's own may expect its ids there.
    place = "cpu" if all(type(each) in _RUN_ON_HOST for each in others) else ids.device
    padding, grown = internals.padding_token(config), ids.to(place)
    queues: dict[int, deque[int]] = {request.id: deque() for request in requests}
    columns: list[list[int]] = []
    for request in requests:
        engine.add(request)
    going = set(queues)
    # Without an end token there is no padding either, and a row that has stopped runs on.
    pads = padding is not None and any(hasattr(each, "eos_token_id") for each in criteria)
    while going:
        while not all(queues.values()):
            for update in engine.step():
                if isinstance(update, Failure):
                    raise ValueError(update.message)
                queues[update.request].append(update.id)
        column = [
            queues[row].popleft() if row in queues else padding or 0 for row in range(len(ids))
        ]
        columns.append(column)
        if streamer is not None:
            streamer.put(torch.tensor(column, device="cpu"))
        done = [token in requests[0].ends for token in column]
        if others:
            grown = torch.cat([grown, grown.new_tensor(column)[:, None]], 1)
            done = [
                own or stop for own, stop in zip(done, others(grown, None).tolist(), strict=True)
            ]
        for row in [row for row in going if done[row] or len(columns) == requests[0].max_tokens]:
            going.remove(row)
            if pads:
                engine.cancel(row)
                del queues[row]
    if streamer is not None:
        streamer.end()
    return torch.cat([ids, ids.new_tensor(columns).T], 1)
