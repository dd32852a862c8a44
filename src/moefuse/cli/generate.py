"""`moefuse generate`."""

import sys
from typing import Annotated

from typer import Argument, Option

from moefuse.cli import flags


def generate(
    model: flags.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to answer, or to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer, in tokens.")] = 256,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    activation_dtype: flags.ActivationDtype = None,
    revision: flags.Revision = None,
    max_model_len: flags.MaxModelLen = None,
    threads: flags.Threads = None,
) -> None:
    """Stream the model's answer to stdout, and the backend and speed to stderr."""
    from moefuse import engines  # first, because it checks the dependencies

    # isort: split
    import torch

    from moefuse.checkpoints import Checkpoint

    if threads is not None:
        torch.set_num_threads(threads)
    options = engines.Options(
        device=device, dtype=dtype, quantize=quantize, activation_dtype=activation_dtype
    )
    checkpoint = Checkpoint(model, revision)
    tokenizer = engines.load_tokenizer(checkpoint)
    prompt_ids = engines.encode_prompt(tokenizer, prompt)
    limit = _answer_limit(checkpoint.config, len(prompt_ids), max_new_tokens, max_model_len)
    loaded = engines.load_checkpoint(checkpoint, options)
    _report(f"Backend: {engines.describe_kernels(loaded)}")

    completion = engines.complete(loaded, tokenizer, prompt_ids, _write, max_new_tokens=limit)
    _write("\n")
    count, speed = len(completion.ids), completion.tokens_per_second
    _report(
        f"Prompt: {len(prompt_ids)} tokens in {completion.first_token_seconds:.2f} s. "
        f"Answer: {count} token{'s' * (count > 1)}{' (the limit)' * (count == limit)}"
        + ("." if speed is None else f" at {speed:.1f} tokens/s.")
    )


def _answer_limit(config: dict[str, object], prompt: int, wanted: int, total: int | None) -> int:
    positions = config.get("max_position_embeddings")
    if total is None and isinstance(positions, int):
        total = positions
    if total is not None and prompt >= total:
        raise ValueError(
            f"the prompt has {prompt} tokens, which leaves no room within {total}; "
            "shorten it or raise --max-model-len"
        )
    return wanted if total is None else min(wanted, total - prompt)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a legacy terminal must not end the answer
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
