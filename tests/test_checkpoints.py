"""Checkpoints that the real quantizers wrote give the logits of those tools' own decoders."""

import json

import pytest
import torch
from safetensors import safe_open

import moefuse
from moefuse import engines
from tests.checkpoint_files import (
    all_checkpoints,
    change_config,
    change_tensors,
    expected,
    random_packed,
)
from tests.models import relative_error, save_random_model


def unsupported_format(folder):
    """A pattern for the format's name, if it is one that moefuse must refuse."""
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    stated = " ".join(str(scheme.get(key)) for key in ("quant_method", "format", "quant_algo"))
    for word, name in ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("fp8", "fp8"), ("float-", "fp8"):
        if word in stated.lower():
            return f"(?i){name}.*not supported"
    if scheme.get("bits") in (2, 3):
        return f"{scheme['bits']}-bit.*not supported"
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            orders = [file.get_tensor(name) for name in file.keys() if name.endswith("g_idx")]  # noqa: SIM118
        if any((order.diff() < 0).any() for order in orders):
            return "act-order.*not supported"
    return None


REFUSALS = {folder: unsupported_format(folder) for folder in all_checkpoints()}
SUPPORTED = [folder for folder, refusal in REFUSALS.items() if refusal is None]
each_supported = pytest.mark.parametrize("folder", SUPPORTED, ids=lambda folder: folder.name)


def error_of(model, folder):
    ids, logits = expected(folder)
    return relative_error(model(ids.to(model.device)).logits, logits)


@each_supported
def test_logits_on_a_cpu(cpu_kernels, folder):
    exact = moefuse.load(folder, device="cpu", dtype="float32", activation_dtype="float")
    assert error_of(exact, folder) < 1e-4
    assert error_of(moefuse.load(folder, device="cpu"), folder) < 0.04


@pytest.mark.gpu
@each_supported
def test_logits_and_generation_on_a_gpu(folder):
    model = moefuse.load(folder, device="cuda", dtype="bfloat16")
    assert error_of(model, folder) < 0.03
    ids, logits = expected(folder)
    prompt = ids[0, :8].tolist()
    completer = engines.Completer(model, 24)
    assert "CUDA graph" in completer.description
    answer = completer.complete(prompt, 16, to_limit=True).ids
    assert logits[0, 7, answer[0]] > logits[0, 7].max() - 0.1 * logits.std()
    # Away from the stored inputs, a near tie between two experts may fall either way.
    whole = model(torch.tensor([prompt + answer[:-1]], device="cuda")).logits[0, 7:].float()
    shortfall = whole.amax(1) - whole[range(16), answer]
    assert (shortfall < 0.1 * whole.std()).sum() >= 14


@pytest.mark.parametrize("folder", [each for each in REFUSALS if REFUSALS[each]], ids=str)
def test_other_formats_are_refused_by_name(folder):
    with pytest.raises(moefuse.CheckpointError, match=REFUSALS[folder]) as refusal:
        moefuse.load(folder)
    refusal.value.args = (str(refusal.value).replace(folder.name, ""),)
    assert refusal.match(REFUSALS[folder])  # the folder's name must not be what matched


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("width", [128, 160], ids=["whole-groups", "short-last-group"])
def test_dense_llama(tmp_path, method, width):
    stock = save_random_model(tmp_path, "llama", intermediate_size=width)

    def pack(tensors):
        for name, module in stock.model.layers.named_modules(prefix="model.layers"):
            if isinstance(module, torch.nn.Linear):
                parts, module.weight.data = random_packed(method, *module.weight.shape, 64)
                del tensors[f"{name}.weight"]
                tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})

    change_tensors(tmp_path, pack)
    scheme = {"quant_method": method, "bits": 4, "group_size": 64, "sym": False}
    change_config(tmp_path, lambda config: config.update(quantization_config=scheme))
    model = moefuse.load(tmp_path, activation_dtype="float")
    ids = torch.randint(96, (2, 9))
    error = relative_error(model(ids.to(model.device)).logits, stock(ids).logits)
    assert error < (0.03 if model.device.type == "cuda" else 1e-4)
    assert isinstance(model.model.layers[0].mlp.down_proj, moefuse.Linear)
