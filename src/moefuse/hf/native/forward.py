"""One call of a causal language model, answered by the native decoder."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from moefuse.backends.cpu.decoder import NativeDecoder
from moefuse.hf import internals
from moefuse.hf.native import dense_cache
from moefuse.ops.gradients import is_transformed
from moefuse.spec import Unsupported

_RECORDINGS = ("output_hidden_states", "output_attentions", "output_router_logits")
_UNDERSTOOD = frozenset(
    {
        *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels"),
        *("cache", "past_key_values", "use_cache", "logits_to_keep", "return_dict", *_RECORDINGS),
        "tokenizer",  # `generate` passes it on, and the stock layers ignore it too
    }
)


def answer(decoder: NativeDecoder, model: Any, given: dict[str, Any]) -> Any:
    """`given` holds the arguments of `forward` that are not None, and has passed `check_call`."""
    config, cache = model.config, given.get("cache", given.get("past_key_values"))
    embeddings = _embeddings(model, given)
    batch, tokens, _ = embeddings.shape
    kept, order = _kept_tokens(given.get("logits_to_keep", 0), batch, tokens)
    if cache is None and _setting(config, given, "use_cache"):
        cache = DynamicCache(config=config)
    logits = _run(decoder, embeddings, given, cache, kept)
    logits = logits.view(batch, len(kept) // batch, logits.shape[1])
    logits, loss = logits if order is None else logits[:, order], None
    if "labels" in given:
        loss = model.loss_function(logits, given["labels"], vocab_size=config.vocab_size)
    keyword = internals.cache_keyword(model)
    output = internals.output_class(model)(loss=loss, logits=logits, **{keyword: cache})
    return output if _setting(config, given, "return_dict") else output.to_tuple()


def _run(
    decoder: NativeDecoder, embeddings: Tensor, given: dict[str, Any], cache: Any, kept: Tensor
) -> Tensor:
    batch, tokens, _ = embeddings.shape
    past = 0 if cache is None else dense_cache.length_of(cache)
    total = past + tokens
    if any(window and total >= window for window in decoder.windows):
        raise Unsupported("the sequence has outgrown the model's sliding window")
    mask = _padding_mask(given.get("attention_mask"), batch, total)
    positions = _positions(given, batch, range(past, total), cache)
    dtypes = dense_cache.Types(decoder.cache_dtypes(embeddings.dtype), embeddings.dtype)
    if cache is None:
        store = dense_cache.Store(batch, dtypes)
    else:
        store = dense_cache.store_behind(cache, decoder, batch, dtypes)
    view = store.reserve(decoder, tokens)
    places = [store.places(tokens, mask)] * len(decoder.windows)
    logits = decoder.step(embeddings, positions, view, places, (), kept)
    store.length = total
    return logits


def _setting(config: Any, given: dict[str, Any], name: str) -> Any:
    return given[name] if name in given else getattr(config, name, None)


def check_call(model: Any, given: dict[str, Any]) -> None:
    config = model.config
    if unknown := given.keys() - _UNDERSTOOD:
        raise Unsupported(f"it does not take the argument {min(unknown)}")
    for name in _RECORDINGS:
        if _setting(config, given, name):
            raise Unsupported(f"{name} is set")
    internals.check_plain_inference(model)
    # The stock layers then refuse a derivative, where the step would leave it out silently.
    if torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters()):
        raise Unsupported("a parameter needs gradients")
    if is_transformed():
        raise Unsupported("forward-mode AD or torch.func is at work")


def _embeddings(model: Any, given: dict[str, Any]) -> Tensor:
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    embeddings = given.get("inputs_embeds")
    if embeddings is None:
        embeddings = model.base_model.embed_tokens(given["input_ids"])
    if embeddings.requires_grad and torch.is_grad_enabled():
        raise Unsupported("the embeddings need gradients")
    if embeddings.ndim != 3 or 0 in embeddings.shape:
        raise Unsupported("the input is not a batch of sequences")
    return embeddings.contiguous()


def _kept_tokens(wanted: int | Tensor, batch: int, tokens: int) -> tuple[Tensor, Tensor | None]:
    """The rising numbers of the tokens that need logits, and their order in each sequence."""
    if isinstance(wanted, int):
        kept = range(tokens)[-wanted:]
        numbers = [first + token for first in range(0, batch * tokens, tokens) for token in kept]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu"), None
    if wanted.ndim != 1:
        raise Unsupported("logits_to_keep differs between sequences")
    every = torch.arange(batch * tokens, device="cpu").view(batch, tokens)
    rising, order = every[0, wanted].unique(return_inverse=True)
    return every[:, rising].flatten(), order


def _padding_mask(mask: Any, batch: int, total: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (batch, total):
        raise Unsupported(
            "attention_mask is not one row for each sequence, as long as the sequence"
        )
    return None if mask.all() else mask.bool()


def _positions(given: dict[str, Any], batch: int, default: range, cache: Any) -> Tensor:
    positions = given.get("position_ids")
    if positions is None:
        positions = torch.arange(default.start, default.stop, device="cpu")
    elif positions.is_floating_point():
        raise Unsupported("position_ids are not integers")
    elif cache is None and "attention_mask" not in given and (positions.diff() != 1).any():
        raise Unsupported("position_ids mark several sequences in one row")
    return positions.expand(batch, len(default)).contiguous()
