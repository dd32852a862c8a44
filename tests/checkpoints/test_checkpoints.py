"""Checkpoints that the real quantizers wrote give the logits of those tools' own decoders."""

import pytest
import torch

import moefuse
from moefuse import formats
from tests.support import stored_formats
from tests.support.checkpoint_files import (
    all_checkpoints,
    change_config,
    change_tensors,
    expected,
    float32_limit,
)
from tests.support.engines import greedy_answer
from tests.support.models import relative_error, save_random_model

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks for quantized activations")
each_checkpoint = pytest.mark.parametrize("folder", all_checkpoints(), ids=lambda path: path.name)


def error_of(model, folder):
    ids, logits = expected(folder)
    return relative_error(model(ids.to(model.device)).logits, logits)


@each_checkpoint
def test_logits_on_a_cpu(cpu_kernels, folder):
    exact = moefuse.load(folder, device="cpu", dtype="float32", activation_dtype="float")
    assert error_of(exact, folder) < float32_limit(folder)
    assert error_of(moefuse.load(folder, device="cpu"), folder) < 0.04


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:decoding without a CUDA graph")
@each_checkpoint
def test_logits_and_generation_on_a_gpu(folder):
    model = moefuse.load(folder, device="cuda", dtype="bfloat16", activation_dtype="float")
    assert error_of(model, folder) < 0.03
    ids, logits = expected(folder)
    prompt = ids[0, :8].tolist()
    answer = greedy_answer(model, prompt, 16)
    assert logits[0, 7, answer[0]] > logits[0, 7].max() - 0.1 * logits.std()
    # Away from the stored inputs, a near tie between two experts may fall either way.
    whole = model(torch.tensor([prompt + answer[:-1]], device="cuda")).logits[0, 7:].float()
    shortfall = whole.amax(1) - whole[range(16), answer]
    assert (shortfall < 0.1 * whole.std()).sum() >= 14


@pytest.mark.parametrize("backend", ["reference", pytest.param("hopper", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("awq_deepseek_v2_g64", "fp8"),
        ("ct_deepseek_v3_w4a16_g32", "int8"),
        ("mxfp4_gpt_oss", "fp8"),
    ],
)
def test_logits_with_8_bit_activations(force_backend, backend, name, element):
    folder = next(each for each in all_checkpoints() if each.name == name)
    target = force_backend(backend)
    model = moefuse.load(folder, device=target.device, dtype=target.dtype, activation_dtype=element)
    assert error_of(model, folder) < {"fp8": 0.12, "int8": 0.05}[element]


def test_a_modelopt_mixture_may_leave_its_source_s_fp8_blocks(tmp_path):
    table = {"experts": {"quant_algo": "NVFP4"}}
    scheme = stored_formats.MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    parts, values = stored_formats.fp8(192, 320, name="scale", exponents=True)
    weights = stored_formats.open_weights(tmp_path, stored_formats.named("attn", parts), scheme)
    weight = weights.matrix("attn", (192, 320), torch.device("cpu"))
    assert torch.equal(formats.dequantize(weight), values)


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("width", [128, 160], ids=["whole-groups", "short-last-group"])
def test_dense_llama(tmp_path, method, width):
    stock = save_random_model(tmp_path, "llama", intermediate_size=width)

    def pack(tensors):
        for name, module in stock.model.layers.named_modules(prefix="model.layers"):
            if isinstance(module, torch.nn.Linear):
                parts, module.weight.data = getattr(stored_formats, method)(
                    *module.weight.shape, 64
                )
                del tensors[f"{name}.weight"]
                tensors.update(stored_formats.named(name, parts))

    change_tensors(tmp_path, pack)
    scheme = {"quant_method": method, "bits": 4, "group_size": 64, "sym": False}
    change_config(tmp_path, lambda config: config.update(quantization_config=scheme))
    model = moefuse.load(tmp_path, activation_dtype="float")
    ids = torch.randint(96, (2, 9))
    error = relative_error(model(ids.to(model.device)).logits, stock(ids).logits)
    assert error < (0.03 if model.device.type == "cuda" else 1e-4)
    assert isinstance(model.model.layers[0].mlp.down_proj, moefuse.Linear)
