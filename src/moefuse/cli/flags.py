"""The arguments of every command that loads a model."""

from typing import Annotated

from typer import Argument, Option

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
    Option(help="int8 or float. By default int8 for integer weights on a CPU."),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
MaxModelLen = Annotated[
    int | None,
    Option(min=2, help="The most tokens in prompt and answer together. By default the model's."),
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default PyTorch's choice.")]
