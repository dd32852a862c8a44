"""The arguments that several commands take."""

import enum
import importlib
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from moefuse import choices, progress
from moefuse.dependencies import require
from moefuse.units import parse_bytes

if TYPE_CHECKING:
    import torch

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hugging Face hub id.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPU, if any.")]
Dtype = Annotated[
    str | None,
    Option(
        help="float32, bfloat16 or float16. By default float32 on a CPU, and the checkpoint's "
        "16-bit type on a GPU."
    ),
]
Quantize = Annotated[
    str | None,
    Option(help="Quantize while loading: int4, int8, or a scheme such as int4-g128."),
]
ActivationDtype = Annotated[
    str | None,
    Option(
        help="float, int8 or fp8. By default int8 for integer and FP4 weights on a CPU, and on "
        "Hopper the 8 bits that a checkpoint asks for, where they are faster."
    ),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
Adapter = Annotated[str | None, Option(help="A PEFT LoRA to apply: a folder or a hub id.")]
MaxModelLen = Annotated[
    int | None,
    Option(min=2, help="The most tokens in prompt and answer together. By default the model's."),
]
Threads = Annotated[
    int | None,
    Option(min=1, help="CPU threads. By default one for each core, within a container's quota."),
]
TensorParallelSize = Annotated[
    int,
    Option(
        "--tensor-parallel-size",
        "-tp",
        min=1,
        help="Split the model among so many ranks: processes with a GPU or some cores each.",
    ),
]
ExpertParallel = Annotated[
    bool,
    Option(
        "--enable-expert-parallel",
        help="Give each rank some whole experts, and not a slice of every one.",
    ),
]
BatchInvariant = Annotated[
    bool,
    Option(
        "--batch-invariant",
        help="Give a token the same bits whatever else is in its batch, at some cost in speed.",
    ),
]

GpuMemory = Annotated[
    str | None,
    Option(help="The most to take of the GPU, such as 16GB. Other experts stay in host memory."),
]


def _a_number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):  # which is within any range
        raise BadParameter("nan is not a number.")
    return value


System = Annotated[str | None, Option(help="A system message.")]
Temperature = Annotated[
    float | None, Option(min=0, max=100, callback=_a_number, help="0 is greedy.")
]
TopP = Annotated[
    float | None,
    Option(
        min=0, max=1, callback=_a_number, help="Sample from the likeliest that have this share."
    ),
]
TopK = Annotated[int | None, Option(min=0, help="Sample from so many of the likeliest. 0 is all.")]
Seed = Annotated[int | None, Option(help="Fixes the random numbers.")]
GpuMemoryUtilization = Annotated[
    float,
    Option(
        min=0,
        max=1,
        callback=_a_number,
        help="The GPU's share for weights and the key-value cache.",
    ),
]
KvCacheMemoryBytes = Annotated[
    int | None, Option(min=1, help="The key-value cache's size. By default 2 GiB on a CPU.")
]


class Weights(enum.StrEnum):
    auto = "auto"
    dummy = "dummy"


LoadFormat = Annotated[
    Weights, Option(help="dummy makes random weights from the config alone, for timing.")
]


def check(
    device: str | None,
    dtype: str | None = None,
    quantize: str | None = None,
    activation_dtype: str | None = None,
    gpu_memory: str | None = None,
) -> None:
    """All that can be told without torch, whose import takes seconds."""
    choices.device_name(device)
    choices.dtype_name(dtype)
    choices.check_activation_dtype(activation_dtype)
    if quantize is not None:
        choices.scheme_parts(quantize)
    if gpu_memory is not None:
        parse_bytes("--gpu-memory", gpu_memory)


def check_sources(model: str, revision: str | None = None, adapter: str | None = None) -> None:
    from moefuse.checkpoints.sources.folder import ADAPTER_FILE, no_weights_error

    for given, config_file in (model, "config.json"), (adapter, ADAPTER_FILE):
        if given is None:
            continue
        if problem := choices.source_problem(given, config_file):
            raise ValueError(problem)
        if (folder := Path(given).expanduser()).is_dir():
            files = [each.name for each in folder.iterdir()]
            if {config_file, ADAPTER_FILE}.isdisjoint(files):  # a lone adapter gets a better word
                raise no_weights_error(given, files, config_file)
    choices.check_revision(model, revision)


def check_text(name: str, text: str | None) -> None:
    if re.search("[\ud800-\udfff]", text or ""):  # as argv keeps bad bytes
        raise ValueError(f"{name} is not valid UTF-8")


def import_libraries(*modules: str) -> None:
    """Ours, and so those that they need, with a progress line."""
    with progress.stage("Importing libraries"):
        for module in modules:
            importlib.import_module(f"moefuse.{module}")


def use_device(device: str | None, threads: int | None, ranks: int = 1) -> "torch.device":
    """Act on --device and --threads for the rest of the process, which is one of `ranks`."""
    require("torch")
    import torch

    from moefuse.backends.threads import respect_cpu_quota
    from moefuse.layers.placement import choose_device

    respect_cpu_quota()
    if threads is not None:
        torch.set_num_threads(threads)
    chosen = choose_device(device, ranks)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return chosen
