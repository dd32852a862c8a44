"""`moefuse generate`."""

import sys
from typing import Annotated

from typer import Argument, Option

from moefuse.cli.loading import Loading, loads_a_model
from moefuse.cli.printing import report


@loads_a_model
def generate(
    loading: Loading,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to answer, or to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer, in tokens.")] = 256,
) -> None:
    """Stream the model's answer to stdout, and the backend and speed to stderr."""
    loading.start_ranks()
    from moefuse.hf.generation import Completer
    from moefuse.hf.tokenizer import TextStream, encode_prompt, load_tokenizer
    from moefuse.loading import describe_kernels, load_checkpoint

    checkpoint, options = loading.open()
    tokenizer = load_tokenizer(checkpoint)
    prompt_ids = encode_prompt(tokenizer, prompt)
    total = loading.token_limit(checkpoint)
    limit = _answer_limit(len(prompt_ids), max_new_tokens, total)
    loaded = load_checkpoint(checkpoint, options)
    completer = Completer(loaded, len(prompt_ids) + limit)
    report(f"Backend: {describe_kernels(loaded)}; {completer.description}")

    text = TextStream(tokenizer, _write)
    ends = loaded.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    completion = completer.complete(prompt_ids, limit, ends=ends, take=text.take)
    text.end()
    _write("\n")
    count, speed = len(completion.ids), completion.tokens_per_second
    report(
        f"Prompt: {len(prompt_ids)} tokens in {completion.seconds[0]:.2f} s. "
        f"Answer: {count} token{'s' * (count > 1)}{' (the limit)' * (count == limit)}"
        + ("." if speed is None else f" at {speed:.1f} tokens/s.")
    )


def _answer_limit(prompt: int, wanted: int, total: int | None) -> int:
    if total is not None and prompt >= total:
        raise ValueError(
            f"the prompt has {prompt} tokens, which leaves no room within {total}; "
            "shorten it or raise --max-model-len"
        )
    return wanted if total is None else min(wanted, total - prompt)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a legacy terminal must not end the answer
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
