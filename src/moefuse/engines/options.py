"""The choices that a user makes when loading, checked before any file is opened."""

from dataclasses import dataclass

import torch

from moefuse import formats
from moefuse.formats import Scheme
from moefuse.layers.packing import check_activation_dtype

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}


@dataclass(frozen=True)
class Recipe:
    """The scheme for each kind of weight. None keeps floats. Routers are never quantized."""

    feed_forward: Scheme | None = None  # experts, shared experts and dense MLPs
    attention: Scheme | None = None
    head: Scheme | None = None


def _recipe(quantize: str | None) -> Recipe:
    if quantize is None:
        return Recipe()
    scheme = formats.parse_scheme(quantize)
    if quantize not in ("int4", "int8"):
        return Recipe(scheme, scheme, None)
    # Attention is a small share of an MoE model's weights, yet over half of int4's loss.
    return Recipe(scheme, formats.parse_scheme("int8"), formats.parse_scheme("int8"))


class Options:
    def __init__(
        self,
        *,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        activation_dtype: str | None = None,
        attn_implementation: str | None = None,
    ) -> None:
        self.device = _device(device)
        self._dtype = _dtype(dtype, self.device)
        self.quantize, self.recipe = quantize, _recipe(quantize)
        check_activation_dtype(activation_dtype, self.device)
        self.activation_dtype = activation_dtype
        self.attn_implementation = attn_implementation

    def dtype_for(self, stored: object) -> torch.dtype:
        """The model's dtype, given the one in its config."""
        if self._dtype is not None:
            return self._dtype
        if self.device.type == "cpu":
            return torch.float32  # the stock norms and attention are fastest in it
        return torch.float16 if stored == torch.float16 else torch.bfloat16


def _device(given: str | int | torch.device | None) -> torch.device:
    if given is None or given == "auto":
        given = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {given!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"there is no device '{device}': torch sees {count} GPUs; use 'cpu'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _dtype(given: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    if given is None or given == "auto":
        return None
    dtype = _DTYPES.get(str(given).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {given!r}")
    if dtype == torch.float32 and device.type == "cuda":
        raise ValueError("on a GPU, dtype must be bfloat16 or float16; float32 runs on 'cpu'")
    return dtype
