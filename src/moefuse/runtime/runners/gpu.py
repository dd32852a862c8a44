"""A `ModelSpec` on a GPU. Each residual sum shares a launch with its norm, and with the router.

A step with prompts replays piecewise CUDA graphs: one from each attention to the next, for its
number of tokens rounded up. Only attention, whose launches follow the sequences, waits for Python.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse import progress
from moefuse.backends.decoder import Rotation, Weights
from moefuse.backends.gpu.norm import Term, Update, add_and_normalize
from moefuse.distributed import lockstep
from moefuse.layers import Experts
from moefuse.models.parity import Trace
from moefuse.runtime import memory
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.graphs import Recorder
from moefuse.runtime.runners.gpu_layers import Layer, Step, key_of
from moefuse.runtime.runners.inputs import Inputs
from moefuse.runtime.runners.paged import PagedRunner
from moefuse.runtime.sequence import Chunk
from moefuse.spec import GQA, LayerSpec, ModelSpec, Shard, Unsupported

# With more tokens, the GPU takes about as long for a layer as Python does.
_PIECEWISE_SIZES = 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048
# So does it with this many multiplications in a layer's MLPs, and then padding is lost time.
_GPU_BOUND_MULTIPLICATIONS = 2.5e11
_FREE_PADDING = 1 / 32  # of the tokens: about what the slower start of eager launches costs
_ROOM_FOR_COPIES = 4 << 30  # with less free, a context needs it more than shared experts do
_Attended = tuple[Tensor, Tensor]  # the residual stream, and what attention is to add to it


def _attend_outside(
    recorder: Recorder,
    current: list[Inputs],
    core: Callable[..., Tensor],
    width: int,
    *tensors: Tensor,
) -> Tensor:
    """On whatever `current` holds at each replay. It refers to no graph, so there is no cycle."""

    def run(out: Tensor, *tensors: Tensor) -> None:
        if runs := current[0].batch.runs:
            real = slice(runs[-1].rows.stop)
            out[real] = core(current[0], *(each[real] for each in tensors))

    out = tensors[-1].new_zeros(len(tensors[-1]), width)
    recorder.outside(run, out, *tensors)
    return out


class GpuRunner(PagedRunner):
    description = "fused attention and norms"

    def __init__(
        self, spec: ModelSpec, weights: Weights, dtype: torch.dtype, uses_graphs: bool, shard: Shard
    ) -> None:
        kinds, gain = [each.attention for each in spec.layers], weights.final_norm.gain
        assert gain is not None
        if spec.batch_invariant and not all(isinstance(each, GQA) for each in kinds):
            raise Unsupported("latent and linear attention round prompts and single tokens unalike")
        super().__init__(kinds, gain.new_empty(0, dtype=dtype), uses_graphs)
        self._spec, self._weights, self.is_batch_invariant = spec, weights, spec.batch_invariant
        self.vocabulary = spec.vocabulary
        pairs = zip(spec.layers, weights.layers, strict=True)
        has_room = not gain.is_cuda or memory.free_on(self.device) > _ROOM_FOR_COPIES
        self._prepared = [Layer(spec, *each, self._like, has_room) for each in pairs]
        own = _weights_for_a_token(spec, spec.layers[-1], weights.layers[-1])
        self._mlp_weights = lockstep.least(shard, own)  # all ranks must pad alike
        rotations: Any = (getattr(each.attention, "rotation", None) for each in weights.layers)
        self._rotations = {key_of(each): each for each in rotations if each is not None}

    def allocate(self, sizes: CacheSizes) -> None:
        self._piecewise: dict[int, Callable[[], _Attended]] = {}
        self._current: list[Inputs] = []
        self._sizes_seen: set[int] = set()
        super().allocate(sizes)
        most = min(sizes.token_budget, _PIECEWISE_SIZES[-1])
        self._piecewise_sizes = [size for size in _PIECEWISE_SIZES if size < most] + [most]
        # With experts in host memory, padding would fetch some, and the bus outlasts Python.
        if self.expert_cache is not None:
            self._piecewise_sizes = []

    def prepare(self, prompt_tokens: int) -> None:
        super().prepare(prompt_tokens)
        with progress.stage("Capturing CUDA graphs"):
            for size in reversed(self._piecewise_sizes if self.uses_graphs else ()):
                if size <= prompt_tokens:
                    self._record(size)

    def _forward(self, inputs: Inputs, trace: Trace | None = None) -> Tensor:
        def attend(core: Callable[..., Tensor], width: int, *tensors: Tensor) -> Tensor:
            return core(inputs, *tensors)

        return self._finish(*self._run_layers(inputs, attend, trace), inputs.kept, trace)

    def _with_prompts(self, chunks: list[Chunk], trace: Trace | None) -> Tensor:
        size = self._piecewise_size(sum(chunk.count for chunk in chunks))
        if size is None or trace is not None:
            return super()._with_prompts(chunks, trace)
        if size in self._sizes_seen:  # recording takes two passes, which one prompt cannot repay
            self._record(size)
        self._sizes_seen.add(size)
        run = self._piecewise.get(size) or self._in_pieces(size, Recorder())  # with the same bits
        self._current[:] = [inputs := self._inputs.inputs(chunks, rows=size)]
        return self._finish(*run(), inputs.kept)

    def _piecewise_size(self, tokens: int) -> int | None:
        """None where eager launches are faster."""
        sizes = self._piecewise_sizes
        if not self.uses_graphs or tokens > max(sizes, default=0):
            return None
        size = sizes[bisect.bisect_left(sizes, tokens)]
        is_gpu_bound = size * self._mlp_weights > _GPU_BOUND_MULTIPLICATIONS
        return None if is_gpu_bound and size - tokens > _FREE_PADDING * tokens else size

    def _record(self, size: int) -> None:
        if size not in self._piecewise and self._pool is not None:
            recorder = Recorder(self._pool)
            self._piecewise[size] = recorder.record(self._in_pieces(size, recorder))

    def _in_pieces(self, size: int, recorder: Recorder) -> Callable[[], _Attended]:
        """Until other inputs are sent it runs on nothing but padding, which no attention sees."""
        self._current[:] = [inputs := self._inputs.inputs([], rows=size)]
        attend = functools.partial(_attend_outside, recorder, self._current)
        return functools.partial(self._run_layers, inputs, attend)

    def _run_layers(
        self, inputs: Inputs, attend: Callable[..., Tensor], trace: Trace | None = None
    ) -> _Attended:
        """Up to the last layer's attention, after which only the rows that need logits matter."""
        weights, positions = self._weights, inputs.batch.positions
        step = Step(
            {key: _angles(each, positions) for key, each in self._rotations.items()}, attend
        )
        update = Update(Term(weights.embed(inputs.ids())), multiplier=self._spec.embedding_scale)
        attended = self._prepared[0].attend(None, update, self.layers[0], step)
        for index in range(1, len(self._prepared)):
            fed = self._feed_forward(index - 1, attended, trace)
            attended = self._prepared[index].attend(*fed, self.layers[index], step)
        return attended

    def _feed_forward(
        self, index: int, attended: _Attended, trace: Trace | None
    ) -> tuple[Tensor | None, Update]:
        stream, update = self._prepared[index].feed_forward(*attended)
        if trace is None:
            return stream, update
        total, *_ = add_and_normalize(stream.float(), update, [self._weights.final_norm])
        return None, Update(Term(trace.exchange(index, total).to(stream.dtype)))

    def _finish(
        self, stream: Tensor, attended: Tensor, kept: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        """The logits of the kept rows. A trace wants the others' residual stream too."""
        spec, weights = self._spec, self._weights
        if kept is not None and trace is None:
            stream, attended = stream.index_select(0, kept), attended.index_select(0, kept)
            kept = None
        fed = self._feed_forward(len(self._prepared) - 1, (stream, attended), trace)
        (x,) = add_and_normalize(*fed, [weights.final_norm])[1]
        logits = weights.head(x if kept is None else x.index_select(0, kept))
        return spec.capped(logits if spec.logit_divisor == 1 else logits / spec.logit_divisor)


def _weights_for_a_token(spec: ModelSpec, layer: LayerSpec, own: Any) -> int:
    """Of one layer's experts and dense MLP."""
    width = 0 if own.dense is None else getattr(own.dense.gate, "out_features", 0)
    if layer.routing is not None:  # a rank may have no part of either
        held = (
            each._packed()[0] for each in own.sparse.experts.modules() if isinstance(each, Experts)
        )
        width += layer.routing.top_k * sum(bank.down.layout.columns for bank in held)
    return 3 * spec.hidden * width


def _angles(rotation: Rotation, positions: Tensor) -> Tensor:
    """Anew for each step: a table for every position of a long context would take a gigabyte."""
    angles = positions[:, None] * rotation.frequencies.float()
    return torch.view_as_real(torch.polar(angles.new_full((), rotation.scale), angles))
