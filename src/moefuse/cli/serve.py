"""`moefuse serve`."""

import math
import warnings
from typing import Annotated

from typer import Option

from moefuse.cli import flags
from moefuse.cli.loading import Loading, loads_a_model
from moefuse.cli.printing import report


def _count(meaning: str, least: int = 1) -> object:
    return Option(min=least, help=meaning)


@loads_a_model
def serve(
    loading: Loading,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="MOEFUSE_API_KEY", help="Needed then on all but /health.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="A web origin that may call, or *. Repeatable.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, Option(help="A name that clients call the server by, or *. Repeatable.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients call the model. By default MODEL. Repeatable.")
    ] = None,
    max_num_seqs: Annotated[
        int | None, _count("Sequences in a batch. By default 64 on a CPU and 256 on a GPU.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, _count("Tokens in a step. By default 512 on a CPU and 2048 on a GPU.")
    ] = None,
    max_queued_seqs: Annotated[int, _count("Sequences that may wait beyond the batch.", 0)] = 1024,
    max_body_bytes: Annotated[int, _count("The largest request.")] = 4 << 20,
    gpu_memory_utilization: flags.GpuMemoryUtilization = 0.9,
    kv_cache_memory_bytes: flags.KvCacheMemoryBytes = None,
    load_format: flags.LoadFormat = flags.Weights.auto,
) -> None:
    """Serve the model over OpenAI's and Anthropic's APIs."""
    if api_key == "":
        raise ValueError("--api-key is empty")
    from moefuse import server

    rank = loading.start_ranks(grace=math.inf)  # to finish its requests
    listener = server.bind(host, port) if rank == 0 else None
    address = listener.getsockname()[0] if listener else host
    allowed = allowed_origins or [], allowed_hosts or []
    access = server.Access.from_flags(api_key, *allowed, host, address)
    if not api_key and not server.is_loopback(address):
        warnings.warn(f"anyone who can reach {host} can use the model; set --api-key", stacklevel=1)
    flags.import_libraries("loading", "hf.planning", "server.running")
    from moefuse.hf.planning import serving_engine
    from moefuse.hf.text import Codec
    from moefuse.loading import describe_kernels, load_checkpoint
    from moefuse.runtime.loop import EngineLoop
    from moefuse.runtime.requests import Limits
    from moefuse.server.running import run

    limits = Limits(
        loading.max_model_len,
        max_num_seqs,
        max_num_batched_tokens,
        kv_cache_memory_bytes,
        gpu_memory_utilization,
    )
    checkpoint, options = loading.open(limits)
    codec = Codec(checkpoint)
    loaded = load_checkpoint(checkpoint, options, random_weights=load_format == "dummy")
    engine = serving_engine(loaded, limits)
    if listener is None:
        return EngineLoop(engine).run()
    if codec.chat is None:
        report(f"{checkpoint.name} has no chat template, so chat requests will be refused.")
    room = f"up to {engine.sizes.max_num_seqs} sequences in a cache of {engine.sizes.tokens} tokens"
    report(f"Backend: {describe_kernels(loaded)}; {engine.description}; {room}")
    names = served_model_name or [loading.model]
    settings = server.Settings(names, access, max_body_bytes, max_queued_seqs, report)
    run(engine, codec, settings, listener, lambda url: report(f"Serving {names[0]} at {url}"))
