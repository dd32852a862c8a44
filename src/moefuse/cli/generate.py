"""`moefuse generate`."""

import contextlib
import itertools
import re
import sys
import warnings
from typing import Annotated

from typer import Argument, Option

from moefuse import progress
from moefuse.cli import flags
from moefuse.cli.loading import Loading, loads_a_model
from moefuse.cli.printing import AnswerPrinter, report

_LARGEST_INPUT = 64 << 20
_PROMPT = Argument(metavar="PROMPT", help="What to answer, or to continue. - reads standard input.")


@loads_a_model
def generate(
    loading: Loading,
    prompt: Annotated[str, _PROMPT],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer, in tokens.")] = 256,
    system: flags.System = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = None,
) -> None:
    """Stream the model's answer to stdout, and the backend and speed to stderr.

    It is greedy unless a sampling flag is given.
    """
    flags.check_text("the prompt", prompt)
    flags.check_text("--system", system)
    rank = loading.start_ranks()
    is_piped = prompt == "-"
    if is_piped and rank == 0:
        prompt = _read_input()
    flags.import_libraries("loading", "hf.planning", "hf.text")
    from moefuse.distributed import group
    from moefuse.hf.planning import lone_engine
    from moefuse.hf.text import Codec, Stops
    from moefuse.loading import describe_kernels, load_checkpoint
    from moefuse.runtime.completion import complete
    from moefuse.runtime.requests import Request
    from moefuse.runtime.sizing import SHORTEST_CONTEXT

    checkpoint, options = loading.open()
    if is_piped and options.shard.ranks > 1:
        prompt = group.share(prompt)
    codec, total = Codec(checkpoint), loading.token_limit(checkpoint)
    prompt_ids = codec.encode_prompt(prompt, total, system)
    limit = _answer_limit(len(prompt_ids), max_new_tokens, total)
    likely = len(prompt_ids) + min(limit, SHORTEST_CONTEXT)
    loaded = load_checkpoint(checkpoint, options.needing(likely))
    # An answer may end at any token, so only the prompt is sure to need room.
    engine = lone_engine(loaded, len(prompt_ids), len(prompt_ids) + limit)
    if (room := engine.sizes.max_model_len + 1 - len(prompt_ids)) < limit:
        warnings.warn(
            f"memory holds an answer of {room} tokens, so that is the limit", stacklevel=1
        )
        limit = room
    if codec.chat is None:
        report(f"{checkpoint.name} has no chat template, so the prompt is continued as plain text.")
    report(f"Backend: {describe_kernels(loaded)}; {engine.description}")

    defaults, printer = codec.defaults, AnswerPrinter()
    answer, taken = codec.answer(Stops(defaults.ends, defaults.stops)), itertools.count(1)

    waiting = contextlib.ExitStack()

    def take(token: int) -> bool:
        waiting.close()
        printer.write(answer.add(token, is_last=next(taken) == limit))
        return answer.stopped

    least = defaults.min_tokens(len(prompt_ids))
    given = temperature, top_p, top_k, seed
    sampling = defaults.greedy if set(given) == {None} else defaults.chosen(*given)
    request = Request(0, prompt_ids, limit, defaults.ends, sampling, min_tokens=least)
    with waiting:
        waiting.enter_context(progress.stage("Reading the prompt"))
        completion = complete(engine, request, take)
    printer.write("\n")
    count, speed = len(completion.ids), completion.tokens_per_second
    report(
        f"Prompt: {len(prompt_ids)} tokens in {completion.seconds[0]:.2f} s. "
        f"Answer: {count} token{'s' * (count > 1)}{' (the limit)' * (not answer.stopped)}"
        + ("." if speed is None else f" at {speed:.1f} tokens/s.")
    )


def _read_input() -> str:
    """Without the line break that `echo` or an editor puts last."""
    data = sys.stdin.buffer.read(_LARGEST_INPUT + 1) if sys.stdin else b""
    if len(data) > _LARGEST_INPUT:
        raise ValueError(f"standard input holds more than {_LARGEST_INPUT >> 20} MiB")
    if not (text := re.sub(r"\r?\n\Z", "", data.decode("utf-8-sig", "surrogateescape"))):
        raise ValueError("the prompt is empty: standard input holds nothing")
    flags.check_text("the prompt", text)
    return text


def _answer_limit(prompt: int, wanted: int, total: int | None) -> int:
    if not prompt:
        raise ValueError("the prompt is empty")
    if total is not None and prompt >= total:
        raise ValueError(
            f"the prompt has at least {prompt} tokens, which leaves no room within {total}; "
            "shorten it or raise --max-model-len"
        )
    return wanted if total is None else min(wanted, total - prompt)
