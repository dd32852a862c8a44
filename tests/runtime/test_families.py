"""Every family through the engine, with chunked prompts, shared prefixes and preemption."""

import contextlib
import dataclasses

import pytest

from moefuse.hf import planning
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.engine import Engine
from moefuse.runtime.sequence import PAGE
from moefuse.spec import Shard
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.engines import FUSED, answer, assert_as_stock, load_pair, mixed_requests
from tests.support.models import ALL_FAMILIES, DENSE_FAMILIES, OTHER_FAMILIES, QWEN4_FAMILIES

pytestmark = gpu_if_any

SPARSE = {"deepseek_v32", "glm_moe_dsa", "deepseek_v4", *QWEN4_FAMILIES}
# Their layers count or choose on the host; the second only before it got its present name.
UNCAPTURED = {"deepseek_v4", *["qwen4_exp_text"] * ("qwen4_moe_text" not in QWEN4_FAMILIES)}


def cramped_engine(model, is_sparse):
    with pytest.warns(match="one request at a time") if is_sparse else contextlib.nullcontext():
        runner = planning.pick_runner(model, batches=True)
    layout, sequences = runner.layout, 1 if is_sparse else 3
    assert layout.resumes and layout.batches != is_sparse
    states = 0 if layout.state_bytes is None else 2 * sequences + 2
    pages = dict.fromkeys(layout.token_bytes, 4)
    return Engine(
        runner, CacheSizes(100, sequences, 40, pages, states, layout.shares_prefixes), Shard()
    )


def check_conversations(engine, stock):
    scheduler, (first,) = engine.scheduler, mixed_requests([61], 5)
    (tokens,) = answer(engine, [first])
    whole = first.prompt + [token.id for token in tokens]
    # A next turn, and then one whose template wrote the opening of the answer otherwise.
    turns = [dataclasses.replace(first, prompt=[*each, 7, 8, 9]) for each in (whole, whole[:58])]
    answers = [answer(engine, [turn])[0] for turn in turns]
    assert scheduler.cache.shared_tokens == 3 * PAGE * engine.sizes.shares_prefixes
    crowd = mixed_requests([62, 30, 1], 8)
    answers += answer(engine, crowd)
    if engine.sizes.max_num_seqs > 1 and None in engine.sizes.pages:
        assert scheduler.preemptions
    assert_as_stock(stock, [first, *turns, *crowd], [tokens, *answers])


@pytest.mark.parametrize("family", ALL_FAMILIES | OTHER_FAMILIES | DENSE_FAMILIES)
def test_a_family_answers_as_stock_transformers(tmp_path, family):
    window = {"sliding_window": 20} if family in ("mixtral", "qwen2_moe") else {}
    model, stock = load_pair(tmp_path, family, **window)
    engine = cramped_engine(model, family in SPARSE)
    assert ("stock" not in engine.description) == (family in FUSED)
    assert engine.runner.uses_graphs == (ON_GPU and family not in UNCAPTURED)
    assert engine.sizes.shares_prefixes or family in SPARSE - set(QWEN4_FAMILIES)
    check_conversations(engine, stock)


def test_gemmas_layers_that_share_keys_take_the_general_path(tmp_path, caplog):
    planning.report_once.cache_clear()
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model, stock = load_pair(tmp_path, "gemma4_text", num_kv_shared_layers=2, **layers)
    check_conversations(cramped_engine(model, is_sparse=False), stock)
    assert "takes its keys and values from another" in caplog.text
