"""A model on several gloo processes gives what it gives in one."""

import os
from unittest import mock

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import ContinuousBatchingConfig, GenerationConfig, StoppingCriteriaList

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.distributed import group
from moefuse.distributed.lockstep import shard_of
from moefuse.hf.text import Codec
from moefuse.layers import sharding
from moefuse.loading import describe_kernels
from moefuse.models.modules import MoEBlock, RoutedExperts
from moefuse.models.walker import walk
from moefuse.runtime.completion import complete
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Request
from moefuse.runtime.sizing import for_one
from moefuse.spec import Shard
from tests.support.checkpoint_files import FIXTURES, all_checkpoints, expected
from tests.support.models import ALL_FAMILIES, greedy_tokens, relative_error, save_random_model
from tests.support.ranks import run_ranks, slow
from tests.support.stored_experts import MIXTURES, quantize_model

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


@slow
def test_models_that_mix_formats(tmp_path):
    references = [
        quantize_model(tmp_path / name, family, scheme, writer_for)
        for name, (family, scheme, writer_for, _) in MIXTURES.items()
    ]
    check_logits(3, [(tmp_path / name, IDS, {}) for name in MIXTURES], references)


def traced(folder):
    model = torch.compile(load(folder), backend="aot_eager", fullgraph=True)
    return model(expected(folder)[0], use_cache=False).logits


@slow
def test_a_model_traces_as_one_graph_with_its_collectives():
    folder = FIXTURES / "gptq_qwen2_moe_4b"
    for logits in run_ranks(2, traced, folder):
        assert relative_error(logits, expected(folder)[1]) < 1e-4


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
    return {
        "sampled": generate(model, do_sample=True),
        "greedy": generate(model),
        "static": generate(model, cache_implementation="static"),
        "beams": generate(model, num_beams=3),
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
        "description": describe_kernels(model),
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
    assert "different inputs" in first["other sampling"]
    assert "differ in expert_parallel" in first["other option"]
    assert "differ in the checkpoint's weights" in first["other weights"]
    assert first["afterwards"] == alone["greedy"]
    assert "2 ranks by tensor" in first["description"]


def batched(folder):
    config = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    results = load(folder).generate_batch([PROMPT, [9, 8]], config, batching, progress_bar=False)
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


def fused_loop(folder):
    from moefuse.runtime.runners.gpu import GpuRunner  # in Triton's interpreter

    model = load(folder)
    runner = GpuRunner(*walk(model), model.dtype, True, shard_of(model))
    engine = Engine(runner, for_one(runner.layout, 16, 16, False), shard_of(model))
    return engine.description, complete(engine, Request(0, PROMPT, 3)).ids


def padded_sizes(folder):
    """Of three prompts, where 16 tokens on 48 hidden values of two experts outlast Python."""
    from moefuse.runtime.runners import gpu

    model, gpu._GPU_BOUND_MULTIPLICATIONS = load(folder), 16 * 3 * 128 * 2 * 48
    runner = gpu.GpuRunner(*walk(model), model.dtype, True, shard_of(model))
    runner._piecewise_sizes = [16, 64]
    return [runner._piecewise_size(tokens) for tokens in (3, 40, 63)]


def test_ranks_with_unequal_shares_pad_prompts_alike(tmp_path):
    pytest.importorskip("triton")
    save_random_model(tmp_path, "qwen3_moe", moe_intermediate_size=96)  # cut into 64 and 32
    assert run_ranks(2, padded_sizes, tmp_path) == [[16, None, 64]] * 2


@slow
@pytest.mark.parametrize("count", [2, 3])
def test_continuous_batching_and_the_fused_gpu_step(tmp_path, count):
    """Both size a cache from the config. On three ranks, two share a key-value head."""
    pytest.importorskip("psutil", reason="older releases size a paged cache with it")
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("runs the step in Triton's interpreter")
    stock = save_random_model(tmp_path, "qwen3_moe", eos_token_id=None)
    wanted = {tuple(prompt): greedy_tokens(stock, prompt, 6) for prompt in (PROMPT, [9, 8])}
    assert run_ranks(count, batched, tmp_path)[0] == wanted
    for description, tokens in run_ranks(count, fused_loop, tmp_path):
        assert "fused" in description
        assert tokens == wanted[tuple(PROMPT)][:3]


@slow
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_next", "gemma4_text", "qwen2"])
def test_the_fused_gpu_step_of_other_families(tmp_path, family):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("runs the step in Triton's interpreter")
    wanted = greedy_tokens(save_random_model(tmp_path, family, eos_token_id=None), PROMPT, 3)
    assert [tokens for _, tokens in run_ranks(2, fused_loop, tmp_path)] == [wanted] * 2


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def granite(expert_parallel=False):
    codec = Codec(Checkpoint(GRANITE, None))
    prompt = codec.encode_prompt("Explain in two sentences why the sky is blue.")
    model = load(GRANITE, quantize="int4", expert_parallel=expert_parallel)
    experts = [each for each in model.modules() if isinstance(each, moefuse.Experts)]
    size = sum(buffer.nbytes for each in experts for buffer in each.buffers())
    answer = greedy_tokens(model, prompt, 16)
    return answer, size, model(torch.tensor([prompt + answer])).logits


@slow
def test_granite_answers_the_same_from_half_of_its_experts_bytes():
    if not isinstance(try_to_load_from_cache(GRANITE, "model.safetensors"), str):
        pytest.skip(f"{GRANITE} is not in the Hugging Face cache")
    answer, size, logits = granite()
    for expert_parallel in False, True:
        for own_answer, own_size, own_logits in run_ranks(2, granite, expert_parallel):
            print(f"{own_size / size:.3f} of the bytes, {relative_error(own_logits, logits):.1e}")
            assert own_answer == answer
            assert own_size <= 0.6 * size
            assert relative_error(own_logits, logits) < 1e-4


def in_own_group(folder):
    address = f"file://{os.environ['_MOEFUSE_RENDEZVOUS']}/own"
    torch.distributed.init_process_group(
        "gloo", address, rank=int(os.environ["RANK"]), world_size=2
    )
    return load(folder, dtype="bfloat16", activation_dtype=None)(expected(folder)[0]).logits


def test_a_programs_own_process_group_and_16_bit_sums():
    folder = FIXTURES / "gptq_qwen2_moe_4b"
    for logits in run_ranks(2, in_own_group, folder):
        assert relative_error(logits, expected(folder)[1]) < 0.04


def sum_that_only_fits_as_a_whole():
    """Two experts give 10000 and -9000, each with a weight of 8."""
    shard, cpu = Shard(int(os.environ["RANK"]), 2, by_expert=True), torch.device("cpu")
    group.join(shard, cpu)
    up, down = torch.ones(2, 1, 1), torch.tensor([10000.0, -9000.0]).view(2, 1, 1)
    whole = sharding.WholeExperts(lambda run, cut: (None, up[run], down[run]), 2, 1, 1)
    part, x = sharding.shard_experts(whole, shard, cpu, "relu2"), torch.ones(1, 1).half()
    block = MoEBlock(None, part.with_routing(moefuse.Routing(2, routed_scale=16)), None, None, True)
    routed = RoutedExperts(part)(x, torch.tensor([[0, 1]]), torch.full((1, 2), 8.0))
    return torch.cat([block(x, torch.zeros(1, 2)), routed])


def test_parts_that_would_overflow_float16():
    for result in run_ranks(2, sum_that_only_fits_as_a_whole):
        torch.testing.assert_close(result, torch.full((2, 1), 8000).half(), rtol=0, atol=0)


def test_several_ranks_need_several_processes():
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        moefuse.load(FIXTURES / "gptq_qwen2_moe_4b", tensor_parallel_size=2)
    with pytest.raises(ValueError, match="at least 1"):
        moefuse.load(FIXTURES / "gptq_qwen2_moe_4b", tensor_parallel_size=0)
