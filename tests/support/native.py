"""Models for the tests of the native step, and a way to tell that it was the step that ran."""

import contextlib
from unittest import mock

import moefuse
from moefuse.hf import internals
from tests.support.models import save_random_model

FAMILIES = ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"]
_NO_WINDOW = {"mixtral": {"sliding_window": None}, "qwen2_moe": {"use_sliding_window": False}}


def load_pair(folder, family, options=None, **changes):
    """Ours and stock transformers', from one random checkpoint."""
    stock = save_random_model(folder, family, **_NO_WINDOW.get(family, {}) | changes)
    return moefuse.load(folder, device="cpu", **options or {}), stock.requires_grad_(False)


@contextlib.contextmanager
def native_only(model, spared_calls=0):
    body = type(model.base_model)
    with mock.patch.object(body, "forward", autospec=True, side_effect=body.forward) as stock:
        yield
    assert stock.call_count <= spared_calls


def cache_of(model, output):
    return output[internals.cache_keyword(model)]


def with_cache(model, cache):
    return {internals.cache_keyword(model): cache, "use_cache": True}
