"""The native step's 16-bit KV cache, with keys and values that 16 bits would spoil."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import moefuse
from moefuse.backends.cpu.decoder import Places
from tests.support.models import relative_error, save_random_model
from tests.support.native import cache_of, native_only, with_cache

pytestmark = pytest.mark.usefixtures("cpu_kernels")

HALF, FULL = torch.float16, torch.float32
IDS = torch.arange(3, 90, 4)[None]
# With every expert chosen, no rounding can change the routing.
SETTINGS = {"num_experts_per_tok": 4, "use_sliding_window": False, "attention_bias": False}


def load_edited(folder, edit, **options):
    """`edit(name, tensor)` changes the first layer's attention in place."""
    tensors = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        edit(name.removeprefix("model.layers.0.self_attn."), tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return moefuse.load(folder, device="cpu", **options)


def native_logits(model):
    with native_only(model):
        output = model(IDS[:, :-1], use_cache=True)
        last = model(IDS[:, -1:], **with_cache(model, cache_of(model, output)))
    return torch.cat([output.logits, last.logits], 1)


def decoder_of(model):
    return model._fast_paths.native.of(model)


@pytest.mark.parametrize("power", [17, -24])
@pytest.mark.parametrize(
    ("family", "scaled", "undone"),
    [
        ("qwen2_moe", "v_proj", "o_proj"),
        ("qwen2_moe", "k_proj", "q_proj"),
        ("qwen3_moe", "k_norm", "q_norm"),
    ],
)
def test_keys_and_values_beyond_the_range_of_float16(tmp_path, family, scaled, undone, power):
    """The factors cancel, so the model computes what its unscaled twin does."""
    twin = save_random_model(tmp_path, family, **SETTINGS)
    factors = {scaled: 2.0**power, undone: 2.0**-power}
    model = load_edited(
        tmp_path, lambda name, each: each.mul_(factors.get(name.split(".")[0], 1)), quantize="int8"
    )
    assert relative_error(native_logits(model), twin(IDS).logits) < 0.05
    assert decoder_of(model).cache_dtypes(FULL) == (FULL, HALF)


def test_large_biases_of_keys_and_queries(tmp_path):
    """Qwen2 has such biases, in the channels that rotate slowest."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    stock = save_random_model(tmp_path, "qwen2_moe", rope_parameters=rope, **SETTINGS)
    stock.requires_grad_(False)

    def edit(name, tensor):
        if size := {"k_proj.bias": 384, "q_proj.bias": 16}.get(name):
            tensor[15::16] = size
            stock.model.layers[0].self_attn.get_parameter(name).copy_(tensor)

    model = load_edited(tmp_path, edit, quantize="int8")
    assert relative_error(native_logits(model), stock(IDS).logits) < 0.05
    assert decoder_of(model).cache_dtypes(FULL) == (FULL, HALF)


def test_a_given_cache_that_float16_cannot_hold_is_not_narrowed(tmp_path):
    stock = save_random_model(tmp_path, "qwen3_moe", **SETTINGS).requires_grad_(False)
    model = moefuse.load(tmp_path, device="cpu", quantize="int8")

    def logits(model):
        cache = DynamicCache(config=stock.config)
        stock(IDS[:, :-1], **with_cache(stock, cache))
        cache.layers[0].values *= 1e6
        return model(IDS[:, -1:], **with_cache(model, cache)).logits

    assert relative_error(logits(model), logits(stock)) < 0.05


def test_the_step_refuses_to_overflow_a_float16_cache(tmp_path):
    save_random_model(tmp_path, "qwen3_moe", **SETTINGS)
    model = load_edited(tmp_path, lambda name, each: each.mul_(1e6 if "v_proj" in name else 1))
    decoder, first = decoder_of(model), torch.zeros(1, dtype=torch.int64)
    shape = 1, model.config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
    cache = decoder.cache([tuple(torch.zeros(2, *shape, dtype=HALF)) for _ in range(2)])
    places = Places(first, first, torch.tensor([[0, 1]]))
    with pytest.raises(ValueError, match="too large for the float16 KV cache"):
        decoder.step(torch.randn(1, model.config.hidden_size), first, cache, [places], (), first)
