"""What the runners of PyTorch code share: a paged cache, and CUDA graphs for steps that decode."""

import bisect
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import progress
from moefuse.backends.attention import PagedLayer
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheLayout, CacheSizes
from moefuse.runtime.graphs import Recorder, host_operation
from moefuse.runtime.runners import Runner
from moefuse.runtime.runners.inputs import InputBuffer, Inputs
from moefuse.runtime.sequence import Chunk
from moefuse.runtime.sizing import STREAMED_SEQUENCES
from moefuse.spec import GQA, MLA, GatedDeltaNet

# Padding rows are alike, and so read only one token's experts more.
_GRAPH_SIZES = (*range(1, 9), 12, 16, 24, 32, 48)


class PagedRunner(Runner):
    """`like` gives the cache's type and device. Off a GPU, `uses_graphs` only pads as they do."""

    def __init__(
        self, kinds: Sequence[GQA | MLA | GatedDeltaNet], like: Tensor, uses_graphs: bool
    ) -> None:
        self._kinds, self._like, self.uses_graphs = kinds, like, uses_graphs
        self.device, self.runs_ahead = like.device, like.is_cuda or uses_graphs
        self.layout = CacheLayout.of((kind, like.dtype) for kind in kinds)
        self._largest_batch: int | None = None
        self.layers: list[Any] = []  # a `PagedLayer`, or recurrent states [slots, floats]

    @abstractmethod
    def _forward(self, inputs: Inputs, trace: Trace | None = None) -> Tensor:
        """The logits of the kept rows."""

    def _passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """The runs of chunks that go through the model together."""
        return [chunks]

    def allocate(self, sizes: CacheSizes) -> None:
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        self.layers.clear()
        self.layers += (self._allocate(kind, sizes) for kind in self._kinds)
        self._inputs = InputBuffer(sizes, self.device, self.is_batch_invariant)
        most = min(sizes.max_num_seqs, self._largest_batch or sizes.max_num_seqs)
        usual = *_GRAPH_SIZES, *range(64, most, 32)
        if self.expert_cache is not None:  # the experts of padding would take slots
            usual = tuple(sorted({*usual, *range(1, STREAMED_SEQUENCES)}))
        self._graph_sizes = [size for size in usual if size < most] + [most]
        self._pool = torch.cuda.graph_pool_handle() if self.device.type == "cuda" else None

    def _allocate(self, kind: GQA | MLA | GatedDeltaNet, sizes: CacheSizes) -> PagedLayer | Tensor:
        if isinstance(kind, GatedDeltaNet):
            return self._like.new_zeros(sizes.states + 1, kind.state, dtype=torch.float32)
        return PagedLayer.allocate(kind, sizes.pages[kind.window] + 1, self._like)

    def prepare(self, prompt_tokens: int) -> None:
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                layer.keys.zero_()
                layer.values.zero_()
        if not self.uses_graphs:
            return
        with progress.stage("Capturing CUDA graphs"):
            for size in reversed(self._graph_sizes):  # the smaller ones reuse the largest's memory
                self._graph(size)

    def host_operation(self) -> str | None:
        """What a step that decodes asks of the host, and a graph therefore cannot hold."""
        step = functools.partial(self._forward, self._inputs.inputs([], 1))
        step()  # a first call may set things up
        return host_operation(step, self.device)

    def __call__(
        self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        passes = self._passes(chunks)
        if len(passes) == 1:
            return self._run(chunks, sampled, trace)
        return torch.cat([self._run(each, sampled, trace).clone() for each in passes])

    def _run(self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None) -> Tensor:
        replay = None
        if self.uses_graphs and trace is None and chunks[-1].decodes:
            size = self._graph_sizes[bisect.bisect_left(self._graph_sizes, len(chunks))]
            replay = self._graph(size)
        if sampled is not None:
            self._inputs.take_sampled(sampled)
        if replay is None:
            return self._with_prompts(chunks, trace)[: sum(chunk.kept for chunk in chunks)]
        self._inputs.send(chunks, size - len(chunks))
        return replay()[: len(chunks)]

    def _with_prompts(self, chunks: list[Chunk], trace: Trace | None) -> Tensor:
        return self._forward(self._inputs.inputs(chunks), trace)

    def _graph(self, size: int) -> Callable[[], Tensor]:
        """It is recorded on nothing but padding, which touches no sequence's cache."""
        if size not in self._graphs:
            step = functools.partial(self._forward, self._inputs.inputs([], size))
            self._graphs[size] = Recorder(self._pool).record(step) if self._pool else step
        return self._graphs[size]
