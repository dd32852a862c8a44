"""The native CPU step, in place of a transformers model's own forward pass."""

from typing import Any

from moefuse import backends
from moefuse.models.families import Family


def attach(model: Any, family: Family | None) -> None:
    """Does nothing unless both the family and the backend have a native step."""
    if family is None or family.decoder is None or not backends.select(model.device).has_decoder:
        return
    from moefuse.hf.native.forward import take_over  # needs the compiled core

    take_over(model, family.decoder)


def is_attached(model: Any) -> bool:
    return hasattr(model, "_native_step") and model.device.type == "cpu"
