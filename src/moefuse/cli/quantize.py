"""`moefuse quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moefuse.cli import flags, interruption
from moefuse.cli.printing import report
from moefuse.units import format_bytes


def quantize(
    model: flags.Model,
    out: Annotated[str, Argument(metavar="OUT", help="A new or empty folder.")],
    quantize: Annotated[str, Option(help="int4, int8, or a scheme such as int4-g128.")] = "int4",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the checkpoint that OUT already holds.")
    ] = False,
    device: flags.Device = None,
    revision: flags.Revision = None,
    threads: flags.Threads = None,
) -> None:
    """Write an unquantized model as a compressed-tensors checkpoint, without calibration."""
    if not out.strip():  # as an unset variable gives; a Path would make it the current folder
        raise ValueError("OUT is empty; name a folder")
    flags.check(device, quantize=quantize)
    from moefuse.checkpoints.export.destination import prepare_destination

    prepare_destination(folder := Path(out).expanduser(), overwrite)  # which may restore the source
    flags.check_sources(model, revision)
    flags.import_libraries("loading")
    from moefuse.checkpoints import Checkpoint
    from moefuse.loading import Options, write_quantized

    options = Options(device=flags.use_device(device, threads), quantize=quantize)
    checkpoint = Checkpoint(model, revision)
    with interruption.unwinding():
        size, obstacle = write_quantized(checkpoint, folder, options, overwrite)
    report(f"Wrote {format_bytes(size)} of weights to {out}")
    if obstacle is None:
        report("It runs in moefuse, and in transformers with the compressed-tensors library.")
    else:
        report(
            "It runs in moefuse only, which includes its vLLM plugin. "
            f"transformers refuses to load it, as {obstacle}."
        )
