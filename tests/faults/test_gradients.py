"""However a derivative is asked for, the answer is a clear error: never zeros, never nothing."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import moefuse
from moefuse import Routing
from moefuse.distributed import group
from tests.support.cases import INT4, Layer, random_weight
from tests.support.models import save_random_model

REFUSAL = "moefuse is for inference only"
GROUPED = {"groups": 1, "top_groups": 1, "group_score": "max", "scoring": "sigmoid"}


def functions_of_each_input(target):
    """For each float input of each operation: the operation as its function, and a value."""
    layer = Layer(INT4, (8, 384, 320), target.device)
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    x, weights, ids = layer.inputs(3, 2, target.dtype)
    logits, bias = torch.randn(3, 8, device=x.device), x[0].clone()
    linear = moefuse.Linear.from_quantized(random_weight(INT4, (384, 384), x.device)[0], bias)

    def experts(x, weights, out=None):
        return moefuse.fused_experts(x, layer.experts, weights, ids, out=out)

    def with_bias(bias):
        return torch.func.functional_call(linear, {"bias": bias}, (x,))

    def route(bias):
        return moefuse.grouped_topk(logits, 2, renormalize=True, bias=bias, **GROUPED)[0]

    return {
        "x": (lambda x: moe(x, logits), x),
        "router-logits": (lambda logits: moe(x, logits), logits),
        "x-of-experts": (lambda x: experts(x, weights), x),
        "weights": (lambda weights: experts(x, weights), weights),
        "x-with-out": (lambda given: experts(given, weights, torch.empty_like(given)), x),
        "logits": (lambda logits: moefuse.fused_topk(logits, 2)[0], logits),
        "selection-bias": (route, logits[0]),
        "x-of-linear": (linear, x),
        "bias-of-linear": (with_bias, bias),
    }


def backward(function, value):
    function(value.clone().requires_grad_()).backward()


def dual_numbers(function, value):
    with forward_ad.dual_level(), torch.no_grad():  # which does not stop forward-mode AD
        function(forward_ad.make_dual(value, torch.ones_like(value)))


def func_grad(function, value):
    torch.func.grad(function)(value)


def func_jvp(function, value):
    torch.func.jvp(function, (value,), (value,))


def with_a_way_around(function):
    """Without it, a gradient that went missing would be PyTorch's error and not a wrong number."""
    return lambda value: function(value).sum() + value.sum()


def check_each_input(target):
    for name, (function, value) in functions_of_each_input(target).items():
        assert torch.equal(function(value.clone().requires_grad_()), function(value)), name
        for differentiate in backward, dual_numbers, func_grad, func_jvp:
            with pytest.raises(RuntimeError, match=REFUSAL):
                differentiate(with_a_way_around(function), value)
                pytest.fail(f"{differentiate.__name__} passed through {name}")


@pytest.mark.parametrize("backend", ["reference", "portable"])
def test_each_input_in_each_mode(force_backend, backend):
    check_each_input(force_backend(backend))


def test_each_input_in_each_mode_on_a_gpu(gpu_target):
    check_each_input(gpu_target)


@pytest.fixture
def layer_of_x(force_backend):
    function, x = functions_of_each_input(force_backend("portable"))["x"]
    torch.compiler.reset()
    return with_a_way_around(function), x


@pytest.mark.parametrize("differentiate", [backward, dual_numbers, func_jvp])
def test_compiled_and_traced_graphs(layer_of_x, differentiate):
    function, x = layer_of_x
    for graph in make_fx(function)(x), torch.compile(function, backend="aot_eager"):
        with pytest.raises(RuntimeError, match=REFUSAL):
            differentiate(graph, x)


def test_a_derivative_that_does_not_pass_through_moefuse_is_right(layer_of_x):
    function, x = layer_of_x
    one = torch.ones(())
    assert torch.func.grad(lambda factor: factor * function(x))(one) == function(x)
    assert torch.func.jvp(lambda factor: factor * function(x), (one,), (one,))[1] == function(x)


def test_what_out_held_before_gets_a_gradient_of_zero(cpu_kernels):
    layer = Layer(INT4, (2, 64, 64), "cpu")
    x, weights, ids = layer.inputs(3, 2, torch.float32)
    before = torch.ones_like(x, requires_grad=True)
    y = moefuse.fused_experts(x, layer.experts, weights, ids, out=before * 2)
    (y + before).sum().backward()
    assert torch.equal(before.grad, torch.ones_like(x))


@pytest.mark.parametrize("join", [group.add_up, lambda part: group.side_by_side(part, [2])])
def test_ranks_do_not_cut_the_graph_where_they_meet(join):
    with pytest.raises(RuntimeError, match=REFUSAL):
        join(torch.ones(2, requires_grad=True) * 2)


IDS = torch.arange(3, 11)[None]


@pytest.fixture(params=["granitemoe", "deepseek_v3"], ids=["native-step", "stock-layers"])
def model(request, tmp_path, cpu_kernels):
    save_random_model(tmp_path, request.param)
    return moefuse.load(tmp_path, device="cpu")


def test_a_model_in_training(model):
    loss = model(IDS, labels=IDS).loss
    assert not loss.requires_grad and not any(each.requires_grad for each in model.parameters())
    model.train().requires_grad_()
    with pytest.raises(RuntimeError, match=REFUSAL):
        model(IDS, labels=IDS).loss.backward()


def test_a_model_with_one_trainable_parameter(model):
    norm = model.model.norm.weight.requires_grad_()
    with pytest.raises(RuntimeError, match=REFUSAL):
        (model(IDS, labels=IDS).loss + norm.square().sum()).backward()


@pytest.mark.parametrize("differentiate", [backward, dual_numbers, func_grad, func_jvp])
def test_a_models_embeddings(model, differentiate):
    function = with_a_way_around(lambda embeddings: model(inputs_embeds=embeddings).logits)
    with pytest.raises(RuntimeError, match=REFUSAL):
        differentiate(function, torch.randn(1, 3, 128))
