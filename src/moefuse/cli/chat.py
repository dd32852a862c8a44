"""`moefuse chat`."""

import contextlib
import io
import math
import re
import sys
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

from moefuse import progress
from moefuse.cli import flags, interruption
from moefuse.cli.loading import Loading, loads_a_model
from moefuse.cli.printing import AnswerPrinter, report

if TYPE_CHECKING:
    from moefuse.hf.conversation import Conversation

_HELP = "/clear starts afresh, Ctrl-C ends an answer, and Ctrl-D or /exit ends the chat."


@loads_a_model
def chat(
    loading: Loading,
    system: flags.System = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. By default the rest of the context.")
    ] = None,
    gpu_memory_utilization: flags.GpuMemoryUtilization = 0.9,
    kv_cache_memory_bytes: flags.KvCacheMemoryBytes = None,
) -> None:
    """Talk with the model. If the input is piped, each of its lines is a turn."""
    flags.check_text("--system", system)
    rank = loading.start_ranks(grace=math.inf)  # Ctrl-C does not end it
    flags.import_libraries("loading", "hf.planning", "hf.conversation")
    from moefuse.hf.conversation import Conversation
    from moefuse.hf.planning import serving_engine
    from moefuse.hf.text import Codec
    from moefuse.loading import describe_kernels, load_checkpoint
    from moefuse.runtime.loop import EngineLoop
    from moefuse.runtime.requests import Limits

    limits = Limits(loading.max_model_len, 1, None, kv_cache_memory_bytes, gpu_memory_utilization)
    checkpoint, options = loading.open(limits)
    codec = Codec(checkpoint)
    if codec.chat is None:
        raise ValueError(f"{checkpoint.name} has no chat template; `generate` continues plain text")
    codec.encode_prompt("-", system=system)  # a template may refuse a system message
    loaded = load_checkpoint(checkpoint, options)
    engine = serving_engine(loaded, limits)
    if rank:
        return EngineLoop(engine).run()
    report(f"Backend: {describe_kernels(loaded)}; {engine.description}")
    sampling = codec.defaults.chosen(temperature, top_p, top_k, seed)
    with contextlib.closing(Conversation(engine, codec, sampling, system, max_new_tokens)) as talk:
        if sys.stdin.isatty():
            return _converse(talk)
        _read_turns(talk)


def _read_turns(talk: "Conversation") -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    for line in sys.stdin:
        if not _take_turn(talk, line.rstrip("\r\n")):
            return


def _converse(talk: "Conversation") -> None:
    import readline  # which gives `input` its editing and history

    from moefuse.hf.text import TextError

    readline.parse_and_bind("set enable-bracketed-paste on")  # so pasted lines are one message
    report(_HELP)
    with interruption.raising():
        while True:
            try:
                line = input(">>> ")
                if re.fullmatch(r"/(?!clear$|exit$)[a-z?]+", line.strip()):  # as /help or /bye
                    report(_HELP)
                elif not _take_turn(talk, line):
                    return
            except TextError as error:
                report(f"moefuse: {error}")
            except KeyboardInterrupt:
                print()
            except EOFError:
                return print()


def _take_turn(talk: "Conversation", line: str) -> bool:
    """Returns whether the chat goes on."""
    if line.strip() == "/clear":
        talk.clear()
    elif line.strip() not in ("", "/exit"):
        _answer(talk, line)
    return line.strip() != "/exit"


def _answer(talk: "Conversation", question: str) -> None:
    """Reasoning goes to stderr, so that a pipe gets the answers alone."""
    printers = {"content": AnswerPrinter(), "reasoning": AnswerPrinter(sys.stderr, is_dim=True)}
    turn, kind, start = talk.ask(question), "", 0.0
    if turn.forgotten:
        report(f"To fit the context, the oldest turns are left out: {turn.forgotten}.")
    with contextlib.closing(talk.answer(turn)) as answer, contextlib.ExitStack() as waiting:
        waiting.enter_context(progress.stage("Reading the prompt"))
        for parts in answer:
            waiting.close()
            start = start or time.perf_counter()
            for part in parts:
                if kind not in ("", part.kind):
                    printers[kind].write("\n\n")
                kind = part.kind
                printers[kind].write(part.text)
    seconds = time.perf_counter() - start
    printers["content"].write("\n")
    report(
        f"Prompt: {len(turn.prompt)} tokens, {turn.cached} of them cached. "
        f"Answer: {turn.tokens} token{'s' * (turn.tokens > 1)}{' (the limit)' * turn.is_cut}"
        + (f" at {(turn.tokens - 1) / seconds:.1f} tokens/s." if turn.tokens > 1 else ".")
    )
