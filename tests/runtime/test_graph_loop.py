"""The GPU's decode loop against stock transformers. Without a GPU its steps run uncaptured."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse
from moefuse.hf import native
from moefuse.hf.generation import Completer
from moefuse.runtime import graph
from moefuse.runtime.graph import fused_step
from moefuse.runtime.graph.cache import FixedCache, read_prompt
from moefuse.runtime.graph.stock_step import StockStep
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.models import FAMILIES, greedy_tokens, relative_error, save_random_model

pytest.importorskip("triton")

pytestmark = gpu_if_any

PROMPT = [5, 17, 80, 33, 9, 61, 40]


@pytest.fixture(autouse=True)
def _stock_layers_on_a_cpu(monkeypatch):
    monkeypatch.setattr(native, "attach", lambda model, family: None)


def load(folder, **options):
    # The interpreter takes float32, in which the tokens must be the very same as stock's.
    return moefuse.load(folder, dtype="float16" if ON_GPU else "float32", **options)


def run(loop, prompt, count, ends=()):
    tokens = []
    loop.run(prompt, count, ends, tokens.append)
    return tokens


def assert_greedy(stock, prompt, tokens):
    """Each token is stock's best after those before it, or as good within rounding."""
    logits = stock(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    shortfall = logits.amax(1) - logits[range(len(tokens)), tokens]
    assert (shortfall <= (0.02 if ON_GPU else 0) * logits.std(1)).all(), shortfall


@pytest.mark.parametrize("family", FAMILIES)
def test_loop_chooses_the_tokens_of_stock_transformers(tmp_path, family):
    stock = save_random_model(tmp_path, family)
    model = load(tmp_path)
    assert graph.obstacle(model, 20) is None
    loop = graph.GraphLoop(model, 20)
    assert ("stock" in loop.description) == (family in ("deepseek_v2", "deepseek_v3", "llama"))
    for prompt, count in (PROMPT, 5), (PROMPT[:1], 3):  # the second finds the first one's cache
        tokens = run(loop, prompt, count)
        assert len(tokens) == count
        assert_greedy(stock, prompt, tokens)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"])
@torch.no_grad()
def test_fused_step_gives_the_logits_of_stock_transformers(tmp_path, family):
    stock = save_random_model(tmp_path, family)
    model = load(tmp_path)
    ids = torch.tensor([[*PROMPT, 3, 4]], device=model.device)
    _, filled = read_prompt(model, ids[:, :-1])
    cache = FixedCache(filled, 16)
    cache.start_from(filled)
    logits = fused_step.FusedStep(model, cache)(ids[0, -1:].clone())
    assert relative_error(logits, stock(ids.cpu()).logits[:, -1]) < (1e-2 if ON_GPU else 1e-5)


def test_loop_stops_at_an_end_token_and_refuses_to_overflow(tmp_path):
    save_random_model(tmp_path, "deepseek_v2")
    loop = graph.GraphLoop(load(tmp_path), 32)
    tokens = run(loop, PROMPT, 25)
    assert run(loop, PROMPT, 25, [tokens[3]]) == tokens[: tokens.index(tokens[3]) + 1]
    with pytest.raises(ValueError, match="do not fit"):
        run(loop, PROMPT, 26)


def test_loop_applies_the_checkpoints_repetition_penalty(tmp_path):
    save_random_model(tmp_path, "llama", eos_token_id=None)
    model = load(tmp_path)
    unpenalized = greedy_tokens(model, PROMPT, 20)
    model.generation_config.repetition_penalty = 3.0
    tokens = run(graph.GraphLoop(model, 27), PROMPT, 20)
    assert tokens == greedy_tokens(model, PROMPT, 20) != unpenalized


def test_a_step_that_differs_from_the_stock_layers_is_refused(tmp_path):
    save_random_model(tmp_path, "mixtral")
    model = load(tmp_path)
    model.model.layers[1].self_attn.register_forward_hook(lambda _, x, y: (y[0] / 2, y[1]))
    with pytest.raises(graph.StepMismatch):
        graph.GraphLoop(model, 16)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 8}, "sliding window"),
        ("mixtral", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rotary"),
    ],
)
def test_what_a_graph_cannot_replay_is_named(tmp_path, family, changes, reason):
    stock = save_random_model(tmp_path, family, **changes)
    model = load(tmp_path)
    assert reason in graph.obstacle(model, 20)
    if ON_GPU:
        with pytest.warns(UserWarning, match=reason):
            completer = Completer(model, 20)
        assert_greedy(stock, PROMPT, completer.complete(PROMPT, 4).ids)


@pytest.mark.parametrize(
    "family", ["deepseek_v2", "deepseek_v3", "llama", "gpt_oss", "minimax_m2", "mistral4"]
)
@torch.no_grad()
def test_stock_step_never_involves_the_host(tmp_path, family):
    save_random_model(tmp_path, family)
    model = load(tmp_path)
    cache = FixedCache(read_prompt(model, torch.tensor([PROMPT], device=model.device))[1], 16)
    step, token, called = StockStep(model, cache), torch.tensor([3], device=model.device), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            called.add(operation.__name__.partition(".")[0])
            return operation(*arguments, **options or {})

    with Recorder():
        step(token)
    assert "index_copy_" in called
    assert not called & {"_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal"}


def test_logits_that_stop_being_finite_end_the_answer(tmp_path):
    save_random_model(tmp_path, "llama")
    model, taken = load(tmp_path), []
    loop = graph.GraphLoop(model, 16)
    loop.run(PROMPT, 3, [], taken.append)
    assert taken[0] not in PROMPT
    model.get_input_embeddings().weight[taken[0]] = torch.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        loop.run(PROMPT, 3, [], taken.append)
    assert taken[3:] == taken[:1]
