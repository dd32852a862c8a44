"""The class that vLLM finds under our name.

Every vLLM process imports this, whatever its release, so the rest waits until the flag is given.
"""

from typing import TYPE_CHECKING, Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moefuse.vllm_plugin import NAME, support

if TYPE_CHECKING:
    from moefuse.vllm_plugin.choice import Choice


class MoefuseConfig(QuantizationConfig):
    """vLLM pickles it for its workers."""

    _choice: "Choice"

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        support.check_version(vllm.__version__)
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
        from moefuse.vllm_plugin.choice import Choice

        self._choice = Choice(model_name, revision, hf_config, self._fields)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._choice.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self._choice.method(layer, prefix, self.packed_modules_mapping)

    def get_checkpoint_weight_mapper(self) -> Any:
        return self._choice.weight_mapper()

    def get_cache_scale_mapper(self) -> Any:
        return self._stock_or_base().get_cache_scale_mapper()

    def get_kv_cache_dtype(self, prefix: str) -> Any:
        return self._stock_or_base().get_kv_cache_dtype(prefix)

    def _stock_or_base(self) -> Any:
        return self._choice.stock or super()

    def __getattr__(self, name: str) -> Any:
        """vLLM tunes its own layers by what a config has, such as `weight_block_size`."""
        choice = None if name.startswith("_") else self.__dict__.get("_choice")
        if choice is None or choice.stock is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(choice.stock, name)
