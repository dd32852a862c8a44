"""A model's step, made again whenever the model has changed."""

from collections.abc import Callable
from typing import Any

from moefuse.hf.native import watch, weights
from moefuse.hf.native.obstacle import Obstacle
from moefuse.hf.native.step import Step
from moefuse.models import invariance
from moefuse.spec import Decoder


class CurrentStep:
    """It does not hold the model, which is then freed as soon as its owner lets go."""

    def __init__(self, model: Any, describe: Callable[[Any], Decoder]) -> None:
        self._describe = describe
        self._loaded_config = self._read(model.config)
        self._loaded_modules = watch.describe_modules(model)
        self._made: tuple[watch.Snapshot, Step | str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": None}  # a copy of the model has other tensors

    def of(self, model: Any) -> Step:
        if self._read(model.config) != self._loaded_config:
            raise Obstacle("the config has changed since loading")
        made = self._made
        if made is None or not _is_current(*made):
            made = self._made = watch.Snapshot(model), self._make(model)
        if isinstance(made[1], str):
            raise Obstacle(made[1])
        return made[1]

    def _read(self, config: Any) -> tuple[Decoder, int, int | None]:
        window = getattr(config, "sliding_window", None)
        return self._describe(config), config.num_hidden_layers, window

    def _make(self, model: Any) -> Step | str:
        try:
            watch.check_unaltered(model, self._loaded_modules)
            if model.device.type != "cpu":
                raise Obstacle("the model has left the CPU")
            spec = invariance.decoder_for(model, self._loaded_config[0])
            return Step(model, spec, weights.gather(model))
        except Obstacle as obstacle:
            return str(obstacle)


def _is_current(snapshot: watch.Snapshot, step: Step | str) -> bool:
    return snapshot.still_holds() and (isinstance(step, str) or step.decoder.is_current())
