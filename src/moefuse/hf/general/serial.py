"""One sequence at a time in transformers' own cache, for layers that pages cannot serve."""

import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import StaticCache

from moefuse.hf import internals
from moefuse.hf.general.stock import StockLayers, contents, outline
from moefuse.models.modules import HostEmbedding
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheLayout, CacheSizes
from moefuse.runtime.graphs import Recorder, host_operation
from moefuse.runtime.runners import Runner
from moefuse.runtime.sampler import send
from moefuse.runtime.sequence import Chunk
from moefuse.spec import Unsupported

# For all heads, of one pass over a prompt. Plain attention holds about 14 bytes for each.
_MOST_SCORES = {"cpu": 1 << 26, "cuda": 1 << 28}
_SHORTEST_PASS = 128  # below this, reading the weights again for each pass would take over
_LEAST_CAPACITY = 256
_STATES = ("conv_states", "recurrent_states")


class SerialRunner(Runner):
    """Pages only count its memory. A slot of recurrent state holds a copy of the whole cache."""

    description = "stock layers, one request at a time"

    def __init__(self, twin: Any) -> None:
        self._stock, self.device = StockLayers(twin), twin.device
        self.vocabulary = self._stock.vocabulary
        self._heads = getattr(twin.config, "num_attention_heads", 1)
        token_bytes: Counter[int | None] = Counter()
        state_bytes = 0
        for layer in getattr(self._stock.probe(1), "layers", ()):
            parts = {id(each): each for each in map(vars(layer).get, ("keys", "values"))}
            token_bytes[getattr(layer, "sliding_window", None)] += _bytes(parts)
            state_bytes += sum(_bytes(vars(layer).get(name, {})) for name in _STATES)
        self.layout = CacheLayout(
            +token_bytes,
            state_bytes or None,
            batches=False,
            resumes=internals.has_fixed_rotation(twin),  # else the whole prompt decides it
            shares_prefixes=bool(state_bytes),
        )

    def allocate(self, sizes: CacheSizes) -> None:
        self._cache: Any = None
        self._slot = 0  # whose contents it holds
        self._saved: dict[int, Any] = {}

    def __call__(
        self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        (chunk,) = chunks
        if self._slot not in (0, chunk.state_out):
            self._saved[self._slot] = copy.deepcopy(self._cache)
        if not chunk.start:
            self._cache = None
        elif chunk.state_in != self._slot:
            self._cache = copy.deepcopy(self._saved[chunk.state_in])
        self._slot = chunk.state_out
        if chunk.ids:
            ids = send(chunk.ids, torch.int64, self.device)
        else:
            assert sampled is not None
            ids = sampled[chunk.sequence.row, None]
        return self._run(chunk, ids, trace)

    def _run(self, chunk: Chunk, ids: Tensor, trace: Trace | None) -> Tensor:
        """A long prompt takes several passes, since masks and indexers grow with its square."""
        step = max(_SHORTEST_PASS, _MOST_SCORES[self.device.type] // (self._heads * chunk.end))
        positions = torch.arange(chunk.start, chunk.end, device=self.device)
        logits: list[Tensor] = []
        step = step if self.layout.resumes else chunk.count
        for own, places in zip(ids.split(step), positions.split(step), strict=True):
            kept = None if chunk.is_scored else places[-1:] - places[0]
            rows, self._cache = self._stock(own[None], places[None], self._cache, kept, trace)
            logits = [*logits, rows] if chunk.is_scored else [rows]
        return torch.cat(logits)[: chunk.kept]


class StaticRunner(SerialRunner):
    """Decodes in a CUDA graph. Its cache doubles when it is full, and each size has its graph."""

    runs_ahead = uses_graphs = True

    def __init__(self, twin: Any) -> None:
        for module in twin.modules():
            if isinstance(module, HostEmbedding):
                module.map_to_device()
        super().__init__(twin)
        if not self.layout.resumes:
            raise Unsupported("its rotary embedding changes with the length")
        self._inputs = torch.zeros(2, 1, 1, dtype=torch.int64, device=self.device)
        cache = self._started(_LEAST_CAPACITY)
        before = outline(cache)
        if name := host_operation(functools.partial(self._decode, cache), self.device):
            raise Unsupported(f"its layers decide things on the host ({name})")
        if outline(cache) != before:
            raise Unsupported("its cache counts on the host")

    def allocate(self, sizes: CacheSizes) -> None:
        super().allocate(sizes)
        self._graphs: dict[int, tuple[Any, Callable[[], Tensor]]] = {}

    def _run(self, chunk: Chunk, ids: Tensor, trace: Trace | None) -> Tensor:
        capacity = max(_LEAST_CAPACITY, 1 << (chunk.end - 1).bit_length())
        if self._cache is None:
            self._cache = StaticCache(self._stock.model.config, max_cache_len=capacity)
            return super()._run(chunk, ids, trace)
        if capacity not in self._graphs:
            self._graphs[capacity] = self._record(capacity)
        cache, replay = self._graphs[capacity]
        if cache is not self._cache:
            _move(self._cache, cache)
            self._cache = cache
        if trace is not None or not chunk.decodes:
            return super()._run(chunk, ids, trace)
        self._inputs[0].copy_(ids)
        self._inputs[1].fill_(chunk.start)
        return replay()

    def _started(self, capacity: int) -> Any:
        """The layers allocate their parts at their first tokens."""
        return self._stock.probe(2, StaticCache(self._stock.model.config, max_cache_len=capacity))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _record(self, capacity: int) -> tuple[Any, Callable[[], Tensor]]:
        step = functools.partial(self._decode, cache := self._started(capacity))
        self._inputs.zero_()
        return cache, Recorder().record(step) if self.device.type == "cuda" else step

    def _decode(self, cache: Any) -> Tensor:
        # With a mask, the fused kernels give one query's whole context to a single SM.
        with sdpa_kernel(SDPBackend.MATH):
            return self._stock(self._inputs[0], self._inputs[1], cache)[0]


def _bytes(values: dict[Any, Any]) -> int:
    return sum(each.nbytes for each in values.values() if isinstance(each, Tensor))


def _move(source: Any, target: Any) -> None:
    """Into the start of a cache that is at least as large."""
    given = contents(source)
    for path, tensor in contents(target).items():
        if isinstance(tensor, Tensor):
            tensor.zero_()[tuple(map(slice, given[path].shape))] = given[path]
