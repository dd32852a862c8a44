"""The device and the float type that a user asks for, checked, and their defaults."""

import os

import torch

from moefuse import choices


def choose_device(given: str | int | torch.device | None, ranks: int = 1) -> torch.device:
    """One of several `ranks` takes the GPU of its number on its machine, unless it names one."""
    name = choices.device_name(given)
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if ranks > 1 and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if (local := int(os.environ.get("LOCAL_WORLD_SIZE", 0))) > count:
            raise ValueError(f"{local} ranks on this machine need a GPU each; torch sees {count}")
    if (device.index or 0) >= count:
        raise ValueError(f"there is no device '{device}': torch sees {count} GPUs; use 'cpu'")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def choose_dtype(
    given: str | torch.dtype | None, device: torch.device, stored: object = None
) -> torch.dtype:
    """`stored` is the type that a checkpoint's config names."""
    if (name := choices.dtype_name(given)) is None:
        if device.type == "cpu":
            return torch.float32  # the stock norms and attention are fastest in it
        return torch.float16 if stored == torch.float16 else torch.bfloat16
    dtype: torch.dtype = getattr(torch, name)
    if dtype == torch.float32 and device.type == "cuda":
        raise ValueError("on a GPU, dtype must be bfloat16 or float16; float32 runs on 'cpu'")
    return dtype
