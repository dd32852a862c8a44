"""The class that vLLM finds under our name.

Every vLLM process imports this, whatever its release, so the rest waits until the flag is given.
"""

import copy
import functools
from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moefuse.vllm_plugin import NAME, releases

if TYPE_CHECKING:
    from moefuse.vllm_plugin.choice import Choice


class _OurLayers(QuantizationConfig):
    """All that the flag changes in a config. `super()` is the checkpoint's own, if vLLM has one."""

    _choice: "Choice"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self._choice.method(layer, prefix, self.packed_modules_mapping, super())

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._choice.rename(hf_to_vllm_mapper)
        super().apply_vllm_mapper(hf_to_vllm_mapper)

    def get_checkpoint_weight_mapper(self) -> Any:
        return self._choice.weight_mapper(super().get_checkpoint_weight_mapper())

    def __reduce__(self) -> tuple[Any, ...]:
        """vLLM pickles a config for its workers, which have to make its class again."""
        return _blank, (type(self).__bases__[-1],), vars(self)


class MoefuseConfig(_OurLayers):
    """Becomes a subclass of the config that vLLM would have made without the flag.

    vLLM's models ask for a config's name and class, read its fields and write to them.
    """

    def __new__(cls, *arguments: Any) -> "MoefuseConfig":
        releases.check(vllm.__version__)  # here, since a new abstract method would stop __init__
        return super().__new__(cls)

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._fields = fields

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MoefuseConfig":
        return cls(config)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # or vLLM would insist on finding one

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """The first call that names the model, on which vLLM's choice of a class depends."""
        from moefuse.vllm_plugin import stock
        from moefuse.vllm_plugin.choice import Choice
        from moefuse.vllm_plugin.stored import Source

        source = Source(model_name, revision, self.__dict__.pop("_fields"))
        own, why_not = stock.make_config(source, hf_config)
        self._choice = Choice(source, hf_config.model_type, why_not)
        if own is not None:
            self.__class__ = _around(own.__class__)
            # Its parts may point back at it.
            self.__dict__.update(copy.deepcopy(vars(own), {id(own): self}))


@functools.cache
def _around(own: type) -> Any:
    return type(f"Moefuse{own.__name__}", (_OurLayers, own), {"__module__": __name__})


def _blank(base: type) -> Any:
    return object.__new__(MoefuseConfig if base is _OurLayers else _around(base))
