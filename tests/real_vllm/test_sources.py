"""The plugin reads the files that vLLM's loader finds, wherever that is told to look."""

import json
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from vllm.config import LoadConfig

from moefuse import CheckpointError
from moefuse.vllm_plugin.stored import Source, read_stored
from tests.real_vllm.engine import check_same_as_load, served_copy, started
from tests.support import mock_hub
from tests.support.mock_hub import COMMIT, HUB_ID

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        # vLLM keeps its client, with the address that it was made for.
        monkeypatch.setattr("vllm.transformers_utils.repo_utils._hf_api", None)
        yield hub


def read(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())["quantization_config"] | changes
    load = LoadConfig(load_format="safetensors", download_dir=str(folder.parent / "downloads"))
    return read_stored(Source(HUB_ID, COMMIT, fields), load)


def test_weights_go_once_to_the_download_dir_and_then_need_no_hub(tmp_path, hub, monkeypatch):
    hub.publish(folder := served_copy("ct_qwen3_moe_w4a16_asym", tmp_path))
    options = {"model": HUB_ID, "revision": COMMIT, "download_dir": str(tmp_path / "downloads")}
    with started(folder, **options) as llm:
        check_same_as_load(llm, folder)
    assert hub.downloaded_weights() == ["model.safetensors"]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    hub.busy = "", [503] * 1000
    assert read(folder).types[QUERY] == "I32"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(folder).types[QUERY] == "I32"


def test_modelscope(tmp_path, hub, monkeypatch):
    folder = served_copy("awq_mixtral_g32_sharded", tmp_path)
    client = SimpleNamespace(snapshot_download=lambda model_id, **options: str(folder))
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", client)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    hub.busy = "", (unasked := [404])
    assert read(folder).types[QUERY] == "I32"
    assert unasked


def test_the_form_of_gptqs_zero_points_is_never_guessed(tmp_path, hub, monkeypatch):
    folder = served_copy("gptq_mixtral_4b_asym_zero0_v1", tmp_path)
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    hub.publish(folder)
    unstated = {"checkpoint_format": None, "format": None}
    assert read(folder, **unstated).quantization.layout == "gptq_v2"
    next((tmp_path / "downloads").rglob("quantize_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(folder).quantization.layout == "gptq"
    with pytest.raises(CheckpointError, match=r"quantize_config\.json may say"):
        read(folder, **unstated)


def test_an_adapter_beside_the_weights_is_refused(tmp_path, hub):
    folder = served_copy("ct_qwen3_moe_w4a16_asym", tmp_path)
    (folder / "adapter_config.json").write_text("{}")
    hub.publish(folder)
    with pytest.raises(ValueError, match="PEFT adapter beside its weights"):
        read(folder)
