"""Models for the tests of the native step, and a way to tell that it was the step that ran."""

import contextlib
from unittest import mock

import moefuse
from moefuse.hf import internals
from moefuse.models import parity
from tests.support.models import save_random_model

FAMILIES = ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"]
OTHERS = ["llama", "gpt_oss", "glm4_moe", "minimax_m2", "gemma4_text"]
_NO_WINDOW = {"mixtral": {"sliding_window": None}, "qwen2_moe": {"use_sliding_window": False}}
_NO_WINDOW |= {family: {"sliding_window": 500} for family in ("gpt_oss", "gemma4_text")}


def load_pair(folder, family, options=None, **changes):
    """Ours and stock transformers', from one random checkpoint."""
    stock = save_random_model(folder, family, **_NO_WINDOW.get(family, {}) | changes)
    return moefuse.load(folder, device="cpu", **options or {}), stock.requires_grad_(False)


@contextlib.contextmanager
def native_only(model):
    """The stock layers may run for the parity check, which a changed model gets again."""
    body = type(model.base_model)
    with mock.patch.object(body, "forward", autospec=True, side_effect=body.forward) as stock:
        yield
    for call in stock.call_args_list:
        assert call.args[0] is not model.base_model
        assert call.kwargs["input_ids"].shape == (1, parity.TOKENS)


def cache_of(model, output):
    return output[internals.cache_keyword(model)]


def with_cache(model, cache):
    return {internals.cache_keyword(model): cache, "use_cache": True}
