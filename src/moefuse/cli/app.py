"""The table of commands."""

import importlib.metadata
from typing import Annotated, Any

import typer

from moefuse.cli.bench_latency import latency
from moefuse.cli.bench_layer import layer
from moefuse.cli.chat import chat
from moefuse.cli.generate import generate
from moefuse.cli.inspect import inspect
from moefuse.cli.quantize import quantize
from moefuse.cli.serve import serve

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command(short_help="Talk with a model.")(chat)
_app.command(short_help="Answer a prompt.")(generate)
_app.command()(serve)
_app.command(short_help="Show a model's routing, formats and memory.")(inspect)
_app.command(short_help="Write a quantized checkpoint.")(quantize)
_bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
_bench.command(short_help="Time one MoE layer.")(layer)
_bench.command(short_help="Time whole answers.")(latency)
_app.add_typer(_bench, name="bench", help="Time a layer or a model beside the machine's floor.")


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print("moefuse", importlib.metadata.version("moefuse"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_show_version, help="Show the version and exit.")


@_app.callback()
def _describe(version: Annotated[bool, _VERSION] = False) -> None:
    """Run quantized Mixture-of-Experts language models on a CPU or an NVIDIA GPU."""


def command() -> Any:
    return typer.main.get_command(_app)


def run(arguments: list[str]) -> None:
    command()(arguments, prog_name="moefuse")
