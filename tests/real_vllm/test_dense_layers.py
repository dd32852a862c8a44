"""vLLM's dense layers by themselves, as the models build them that cannot run on every CPU."""

import contextlib
import functools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.mamba.mamba_mixer2 import mamba_v2_sharded_weight_loader
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.utils import set_weight_attrs
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.real_vllm.engine import engine_config
from tests.support import stored_formats
from tests.support.models import relative_error, tiny_config

HIDDEN = 128
FORMATS = {
    "awq": (stored_formats.awq, stored_formats.AWQ),
    "fp8": (stored_formats.fp8, stored_formats.FP8),
    "act-order": (
        functools.partial(stored_formats.gptq, shuffled=True),
        stored_formats.GPTQ | {"desc_act": True},
    ),
}
each_format = pytest.mark.parametrize("format", FORMATS)


class Stored:
    """A checkpoint of one matrix."""

    def __init__(self, folder, format, module, rows):
        write, scheme = FORMATS[format]
        self.folder, self.module, (self.parts, self.values) = folder, module, write(rows, HIDDEN)
        save_file(stored_formats.named(module, self.parts), folder / "model.safetensors")
        settings = {"architectures": ["MixtralForCausalLM"], "quantization_config": scheme}
        tiny_config("mixtral", **settings).save_pretrained(folder)

    @contextlib.contextmanager
    def building(self, dtype):
        """Gives the config for its layer."""
        config = engine_config(self.folder, dtype=dtype)
        with set_current_vllm_config(config), set_default_torch_dtype(dtype):
            distributed.init_distributed_environment(1, 0, f"file://{self.folder}/rank", 0, "gloo")
            try:
                distributed.initialize_model_parallel()
                yield config.quant_config
            finally:
                distributed.cleanup_dist_env_and_memory()

    def layer(self, config, rows):
        options = {"bias": False, "quant_config": config, "prefix": self.module}
        return ColumnParallelLinear(HIDDEN, rows, **options)

    def load(self, layer):
        for name, tensor in self.parts.items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("format", ["awq", "act-order"])
def test_deepseek_v4_finds_the_values_of_wo_a(tmp_path, format):
    stored = Stored(tmp_path, format, "model.layers.0.attn.wo_a", 128)
    with stored.building(torch.float32) as config:
        stored.load(layer := stored.layer(config, 128))
    assert torch.equal(layer.weight, stored.values)


@pytest.mark.skipif(
    not hasattr(sparse_attn_indexer, "init_indexer_wk_weights_proj"),
    reason="this release gives the indexer's layers no quantization config",
)
@each_format
def test_the_indexer_joins_the_values_of_wk(tmp_path, format):
    stored, indexer = Stored(tmp_path, format, "model.layers.0.indexer.wk", 128), nn.Module()
    indexer.head_dim, indexer.n_head, indexer.process_weights_after_loading = 128, 2, None
    with stored.building(torch.bfloat16) as config, torch.no_grad():
        prefix = stored.module.removesuffix(".wk")
        sparse_attn_indexer.init_indexer_wk_weights_proj(indexer, HIDDEN, config, prefix)
        indexer.weights_proj.weight.fill_(3)
        stored.load(indexer.wk)
        sparse_attn_indexer.fuse_indexer_wk_weights_proj(indexer)
    expected = torch.cat([stored.values, torch.full((2, HIDDEN), 3)]).bfloat16()
    assert torch.equal(indexer.wk_weights_proj.weight, expected)


def replace_loader(layer, loader):
    del layer.weight.weight_loader
    set_weight_attrs(layer.weight, {"weight_loader": loader})


@each_format
def test_mambas_loader_chooses_the_rows_of_a_packed_layer(tmp_path, format):
    """The second of two ranks: half of 128 rows, all of a group's 32, and half of 16."""
    stored = Stored(tmp_path, format, "model.layers.0.mixer.in_proj", 176)
    shares = [(128, 0, False), (64, 32, True), (16, 0, False)]
    with stored.building(torch.float32) as config:
        layer = stored.layer(config, 104)
        replace_loader(layer, mamba_v2_sharded_weight_loader(shares, 2, 1))
        stored.load(layer)
        values = get_and_maybe_dequant_weights(layer)
    assert relative_error(values, torch.cat([stored.values[64:160], stored.values[168:]])) < 1e-6


def test_a_loader_that_does_more_is_refused(tmp_path):
    stored = Stored(tmp_path, "awq", "model.layers.0.attn.wq_b", 128)
    with stored.building(torch.float32) as config:
        layer = stored.layer(config, 128)
        replace_loader(layer, lambda parameter, tensor: parameter.copy_(tensor.flip(1)))
        with pytest.raises(ValueError, match=r"the way in which this model loads .*wq_b"):
            stored.load(layer)
