"""Which part of each linear layer a rank holds.

transformers' own plans cut evenly and need a key-value head for every rank. Here a cut may be
uneven or empty, and ranks share a key-value head where there are too few.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.checkpoints.spellings import MIXTRAL, USUAL
from moefuse.distributed.modules import Narrowed
from moefuse.hf import internals
from moefuse.loading.outline import Outline
from moefuse.models.families import FAMILIES
from moefuse.spec import Shard

# Layers are code, and their parts' names do not show that heads never meet. These have been read.
_KNOWN_TYPES = {*FAMILIES, "llama", "mistral", "qwen2", "qwen3"}
# The layers before the activation, then the one after it.
_FEED_FORWARDS = (USUAL, MIXTRAL, USUAL[1:])
_VOCABULARY_UNIT = 8  # cuBLAS is slower on other multiples


@dataclass(frozen=True)
class Cut:
    """A run of a layer's outputs, or of its inputs. The latter may be empty."""

    shard_range: ShardRange
    is_summed: bool = False  # over the ranks, straight after the product


@dataclass(frozen=True)
class _Heads:
    queries: slice
    keys: slice
    is_spare: bool = False  # on a rank that is left without any, and whose result is dropped


def _heads_of(shard: Shard, queries: int, keys: int) -> _Heads:
    group = queries // keys
    if shard.ranks <= keys:
        own = shard.cut(keys)
        return _Heads(_times(own, group), own)
    teams = (Shard(key, keys).cut(shard.ranks) for key in range(keys))
    key, team = next((key, team) for key, team in enumerate(teams) if shard.rank < team.stop)
    own = Shard(shard.rank - team.start, _length(team)).cut(group)
    held = _or_first(own)
    first = key * group
    return _Heads(slice(first + held.start, first + held.stop), slice(key, key + 1), held != own)


def _times(run: slice, factor: int) -> slice:
    return slice(run.start * factor, run.stop * factor)


def _length(run: slice) -> int:
    return run.stop - run.start


def _or_first(run: slice) -> slice:
    """Stock layers cannot run on nothing."""
    return run if _length(run) else slice(0, 1)


class Plan:
    """`unit_of(name)` is the multiple at which a layer's inputs can be cut without cost."""

    def __init__(self, outline: Outline, shard: Shard, unit_of: Callable[[str], int]) -> None:
        skeleton = outline.skeleton
        large: Mapping[str, Any] = outline.large
        stock_blocks = outline.blocks is not None and outline.blocks.routing is None
        self._large, self._shard = large, shard
        self.cuts: dict[str, Cut] = {}
        self._attention: dict[str, _Heads] = {}
        self._norms: dict[str, slice] = {}
        self._experts = [name for name, module in large.items() if internals.is_experts(module)]
        self._feed_forwards = 0
        if skeleton.config.model_type in _KNOWN_TYPES:
            blocks = {name.rpartition(".")[0] for name in self._experts}
            for name, module in skeleton.named_modules():
                self._cut_attention(name, module)
                is_shared = name.rpartition(".")[0] in blocks
                # A stock block adds its shared experts after the ranks' sum, so they stay whole.
                if not (is_shared and stock_blocks):
                    self._cut_feed_forward(name, unit_of, is_shared)
        if not self._attention:
            warnings.warn(
                f"the attention of {skeleton.config.model_type} is not split: every rank holds and "
                "runs all of it",
                stacklevel=2,
            )

    def _turned(self, steps: int) -> Shard:
        """The larger pieces of uneven cuts go to each rank in turn, which evens out memory."""
        return replace(self._shard, rank=(self._shard.rank + steps) % self._shard.ranks)

    def shard_of_experts(self, name: str) -> Shard:
        return self._turned(self._experts.index(name))

    def cut_head(self, name: str, vocabulary: int) -> list[int]:
        """Returns how many logits each rank gives."""
        ranks = self._shard.ranks
        runs = [Shard(rank, ranks).cut(vocabulary, _VOCABULARY_UNIT) for rank in range(ranks)]
        self.cuts[name] = Cut(ShardRange(ROWS, _or_first(runs[self._shard.rank])))
        return list(map(_length, runs))

    def _has(self, name: str, *children: str) -> bool:
        return all(f"{name}.{child}" in self._large for child in children)

    def _cut_feed_forward(self, name: str, unit_of: Callable[[str], int], is_shared: bool) -> None:
        names = next((names for names in _FEED_FORWARDS if self._has(name, *names)), None)
        if names is not None:
            *inner, down = (f"{name}.{child}" for child in names)
            shard = self._turned(self._feed_forwards)
            self._feed_forwards += 1
            own = shard.cut(self._large[down].in_features, unit_of(down))
            self.cuts |= dict.fromkeys(inner, Cut(ShardRange(ROWS, _or_first(own))))
            self.cuts[down] = Cut(ShardRange(COLUMNS, own), is_summed=not is_shared)

    def _cut_attention(self, name: str, module: Any) -> None:
        output = "o_proj" if hasattr(module, "o_proj") else "out_proj"
        if self._has(name, "kv_b_proj", output):  # every head has keys of its own, from a latent
            queries = keys = module.num_heads
            by_query = ["kv_b_proj", "q_b_proj" if self._has(name, "q_b_proj") else "q_proj"]
            by_key = []
        elif self._has(name, "q_proj", "k_proj", "v_proj", output):
            keys = module.k_proj.out_features // module.head_dim
            queries = keys * module.num_key_value_groups
            by_query, by_key = ["q_proj"], ["k_proj", "v_proj"]
        else:
            return
        heads = self._attention[name] = _heads_of(self._shard, queries, keys)
        for children, own, count in (by_query, heads.queries, queries), (by_key, heads.keys, keys):
            for child in children:
                rows = _times(own, getattr(module, child).out_features // count)
                norm = child.replace("_proj", "_norm")
                if hasattr(module, norm) and len(getattr(module, norm).weight) > module.head_dim:
                    self._norms[f"{name}.{norm}"] = rows  # it needs every head, so cut after it
                else:
                    self.cuts[f"{name}.{child}"] = Cut(ShardRange(ROWS, rows))
        inputs = _times(heads.queries, getattr(module, output).in_features // queries)
        inputs = slice(0, 0) if heads.is_spare else inputs
        self.cuts[f"{name}.{output}"] = Cut(ShardRange(COLUMNS, inputs), is_summed=True)

    def fit(self, model: Any) -> None:
        """Tell the stock attention, and whatever makes a cache for it, how many heads are here."""
        for name, rows in self._norms.items():
            model.set_submodule(name, Narrowed(model.get_submodule(name), rows))
        for name, heads in self._attention.items():
            module, config = model.get_submodule(name), model.config
            queries, keys = _length(heads.queries), _length(heads.keys)
            module.num_key_value_groups = queries // keys
            if getattr(module, "sinks", None) is not None:
                module.sinks = nn.Parameter(module.sinks[heads.queries].clone(), False)
            if hasattr(module, "kv_b_proj"):  # its cache holds the latent, whatever the heads
                module.num_heads = queries
            else:
                config.head_dim = module.head_dim
                config.num_attention_heads, config.num_key_value_heads = queries, keys
