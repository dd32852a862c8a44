"""The flags of every command that loads a model, declared and acted on once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from moefuse import progress
from moefuse.cli import flags, ranks

if TYPE_CHECKING:
    from moefuse.checkpoints import Checkpoint
    from moefuse.loading import Options
    from moefuse.runtime.requests import Limits


@dataclasses.dataclass(frozen=True)
class Loading:
    model: flags.Model
    device: flags.Device = None
    dtype: flags.Dtype = None
    quantize: flags.Quantize = None
    activation_dtype: flags.ActivationDtype = None
    revision: flags.Revision = None
    adapter: flags.Adapter = None
    max_model_len: flags.MaxModelLen = None
    threads: flags.Threads = None
    tensor_parallel_size: flags.TensorParallelSize = 1
    expert_parallel: flags.ExpertParallel = False
    batch_invariant: flags.BatchInvariant = False
    gpu_memory: flags.GpuMemory = None

    def __post_init__(self) -> None:
        flags.check(self.device, self.dtype, self.quantize, self.activation_dtype, self.gpu_memory)

    def start_ranks(self, grace: float = ranks.GRACE_SECONDS) -> int:
        if not ranks.are_started():  # else this one must meet the others, to tell them
            flags.check_sources(self.model, self.revision, self.adapter)
        return ranks.start(self.tensor_parallel_size, self.device, grace)

    def open(self, serving: "Limits | None" = None) -> "tuple[Checkpoint, Options]":
        from moefuse.checkpoints import Checkpoint
        from moefuse.loading import Options
        from moefuse.runtime.requests import Limits

        with progress.stage("Opening the device"):
            options = Options(
                device=flags.use_device(self.device, self.threads, self.tensor_parallel_size),
                dtype=self.dtype,
                quantize=self.quantize,
                activation_dtype=self.activation_dtype,
                tensor_parallel_size=self.tensor_parallel_size,
                expert_parallel=self.expert_parallel,
                batch_invariant=self.batch_invariant,
                gpu_memory=self.gpu_memory,
                limits=serving or Limits(self.max_model_len),
                serves=serving is not None,
            )
        return Checkpoint(self.model, self.revision, adapter=self.adapter), options

    def token_limit(self, checkpoint: "Checkpoint") -> int | None:
        from moefuse.hf.configs import longest_context

        return self.max_model_len or longest_context(checkpoint)


def loads_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Loading` in place of the command's first parameter."""
    shared = inspect.signature(Loading).parameters
    model, *options = shared.values()
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Loading(**{name: given.pop(name) for name in shared}), **given)

    parameters = [model, *own, *options]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
