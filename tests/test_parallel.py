"""A model on several gloo processes gives what it gives in one."""

import os
from unittest import mock

import pytest
import torch
from transformers import StoppingCriteriaList

import moefuse
from moefuse import engines
from moefuse.engines import graph
from tests.checkpoint_files import FIXTURES, all_checkpoints, expected
from tests.models import ALL_FAMILIES, relative_error, save_random_model
from tests.ranks import run_ranks, slow

pytestmark = [
    pytest.mark.usefixtures("cpu_kernels"),
    pytest.mark.filterwarnings("ignore:the checkpoint asks for quantized activations"),
]
IDS = torch.arange(3, 93, 3).view(2, 15)
PROMPT = [5, 6, 7]


def load(folder, **options):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"device": "cpu", "activation_dtype": "float"} | options
    return moefuse.load(folder, tensor_parallel_size=ranks, **options)


def logits_both_ways(cases):
    return [
        [load(folder, expert_parallel=way, **options)(ids).logits for way in (False, True)]
        for folder, ids, options in cases
    ]


def check_logits(count, cases, references):
    """`cases` are a folder, ids and options each."""
    first, *others = run_ranks(count, logits_both_ways, cases)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    errors = {
        f"{folder.name} {options} by {way}": relative_error(logits, reference)
        for (folder, _, options), both, reference in zip(cases, first, references, strict=True)
        for way, logits in zip(("tensor", "expert"), both, strict=True)
    }
    print(f"{count} ranks, {len(errors)} loads: the largest error is {max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error < 1e-4}


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=slow)])
def test_each_checkpoint_gives_the_logits_of_one_process(count):
    cases = [(folder, expected(folder)[0], {}) for folder in all_checkpoints()]
    check_logits(count, cases, [load(folder)(ids).logits for folder, ids, _ in cases])


@pytest.mark.parametrize(
    ("count", "families"),
    [
        pytest.param(3, ["qwen2_moe", "deepseek_v3", "gpt_oss", "olmoe"], id="3-some"),
        pytest.param(2, ALL_FAMILIES, marks=slow, id="2-all"),
        # More ranks than heads of either kind, than groups and than experts.
        pytest.param(5, ALL_FAMILIES, marks=slow, id="5-all"),
    ],
)
def test_each_family_matches_stock_transformers(tmp_path, count, families):
    stock = [save_random_model(tmp_path / family, family)(IDS).logits for family in families]
    check_logits(count, [(tmp_path / family, IDS, {}) for family in families], stock)


@slow
def test_qwen3_on_eight_ranks(tmp_path):
    """Its proportions: four key-value heads, and an expert width of six groups."""
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 16}
    save_random_model(tmp_path, "qwen3_moe", moe_intermediate_size=6 * 32, num_experts=12, **sizes)
    cases = [(tmp_path, IDS, {"quantize": "int4-g32"})]
    check_logits(8, cases, [load(tmp_path, quantize="int4-g32")(IDS).logits])


def test_quantizing_while_loading_gives_the_weights_of_one_process(tmp_path):
    save_random_model(tmp_path, "qwen2_moe", moe_intermediate_size=160, attention_bias=True)
    cases = [(tmp_path, IDS, {"quantize": name}) for name in ("int4", "int8-row", "int4-g128")]
    check_logits(2, cases, [load(tmp_path, **options)(IDS).logits for *_, options in cases])


def failure_of(call):
    with pytest.raises(Exception) as caught:
        call()
    return str(caught.value)


def generate(model, **options):
    ids = torch.tensor([PROMPT])
    options = {"max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0} | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, 3:].tolist()


def ways_to_generate(model):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    looped = []
    with mock.patch("moefuse.engines.graph.loop.can_fuse", return_value=False):
        graph.GraphLoop(model, 32).run(PROMPT, 12, [], looped.append)
    return {
        "sampled": generate(model, do_sample=True),
        "greedy": generate(model),
        "static": generate(model, cache_implementation="static"),
        "beams": generate(model, num_beams=3),
        "graph loop": looped,
    }


def behave(folder, other_folder):
    model, rank = load(folder), int(os.environ["RANK"])
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as reduce:
        model(IDS)

    def stop_on_last_rank(ids, scores, **options):
        return torch.full((1,), rank == 1 and ids.shape[1] >= 7)

    return {
        "sums": sum(call.args[0].is_floating_point() for call in reduce.call_args_list),
        "generated": ways_to_generate(model),
        "stopped": generate(model, stopping_criteria=StoppingCriteriaList([stop_on_last_rank])),
        "other ids": failure_of(lambda: model(IDS + rank)),
        "other length": failure_of(lambda: model(IDS[:, rank:])),
        "other sampling": failure_of(lambda: generate(model, do_sample=bool(rank))),
        "other option": failure_of(lambda: load(folder, expert_parallel=bool(rank))),
        "other weights": failure_of(lambda: load([folder, other_folder][rank])),
        "afterwards": generate(model),
        "description": engines.describe_kernels(model),
    }


def test_ranks_never_diverge(tmp_path):
    folders = tmp_path / "first", tmp_path / "second"
    for folder in folders:
        save_random_model(folder, "qwen2_moe", use_sliding_window=False)
    alone = ways_to_generate(load(folders[0]))
    assert alone["sampled"] != alone["greedy"]
    first, second = run_ranks(2, behave, *folders)
    assert first == second
    assert first["generated"] == alone
    assert first["sums"] == 2 * 2  # for attention and for both kinds of experts, in two layers
    assert first["stopped"] == alone["greedy"][:4]
    assert "different inputs" in first["other ids"]
    assert "different inputs" in first["other length"]
    assert "different tokens" in first["other sampling"]
    assert "differ in expert_parallel" in first["other option"]
    assert "differ in the checkpoint's weights" in first["other weights"]
    assert first["afterwards"] == alone["greedy"]
    assert "2 ranks by tensor" in first["description"]
    assert "native" not in first["description"]


def test_several_ranks_need_several_processes():
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        moefuse.load(FIXTURES / "gptq_qwen2_moe_4b", tensor_parallel_size=2)
    with pytest.raises(ValueError, match="at least 1"):
        moefuse.load(FIXTURES / "gptq_qwen2_moe_4b", tensor_parallel_size=0)
