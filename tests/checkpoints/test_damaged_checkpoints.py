"""A folder as people have it gives the clean result, and a damaged one an error that names why."""

import json
import re

import pytest

import moefuse
from moefuse.checkpoints import Checkpoint
from tests.support.altered_checkpoints import (
    ASYMMETRIC_GPTQ,
    COMPRESSED,
    DAMAGE,
    GPTQ,
    HARMLESS,
    SHARDED,
    added,
    moved_and_linked,
    nest,
    renamed,
    scheme,
    without,
)
from tests.support.checkpoint_files import (
    FIXTURES,
    change_config,
    copy_of,
    expected,
)
from tests.support.models import relative_error


@pytest.mark.parametrize(("source", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(tmp_path, source, damage, message):
    folder = copy_of(FIXTURES / source, tmp_path)
    damage(folder)
    with pytest.raises(moefuse.CheckpointError, match=re.escape(message)) as error:
        moefuse.load(folder)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("name", "message"), [("a.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_kinds_of_file_are_named(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(moefuse.CheckpointError, match=message):
        moefuse.load(tmp_path)


@pytest.mark.parametrize(("source", "change"), HARMLESS.values(), ids=HARMLESS)
def test_harmless_changes_give_the_same_logits(tmp_path, cpu_kernels, source, change):
    folder = copy_of(FIXTURES / source, tmp_path)
    change(folder)
    ids, logits = expected(folder)
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    assert relative_error(model(ids).logits, logits) < 1e-4


def test_a_damaged_file_beside_a_whole_model_is_left_out_with_a_warning(tmp_path, cpu_kernels):
    folder = copy_of(FIXTURES / GPTQ, tmp_path)
    renamed("model.safetensors", "4bit.safetensors")(folder)
    (folder / "adapter.safetensors").write_text("version https://git-lfs")
    with pytest.warns(UserWarning, match="adapter.safetensors is a Git LFS pointer"):
        model = moefuse.load(folder, device="cpu", activation_dtype="float")
    ids, logits = expected(folder)
    assert relative_error(model(ids).logits, logits) < 1e-4


def test_the_language_model_is_taken_out_of_a_multimodal_one(tmp_path, cpu_kernels):
    folder = copy_of(FIXTURES / GPTQ, tmp_path)
    nest(folder, "llava", "language_model.{}".format)
    added("vision_tower.patch.weight")(folder)
    with pytest.warns(UserWarning, match="only the language model is loaded; vision_tower"):
        model = moefuse.load(folder, device="cpu", activation_dtype="float")
    ids, logits = expected(folder)
    assert relative_error(model(ids).logits, logits) < 1e-4


def test_links_into_a_hub_cache_are_followed(tmp_path):
    snapshots = tmp_path / "models--owner--name" / "snapshots"
    snapshots.mkdir(parents=True)
    folder = copy_of(FIXTURES / SHARDED, snapshots)
    moved_and_linked("../../blobs")(folder)
    (tmp_path / "shortcut").symlink_to(folder)
    assert Checkpoint(tmp_path / "shortcut", None).open_weights(str).has_matrix("lm_head")


def test_the_form_of_gptq_zero_points_may_be_in_the_side_file_alone(tmp_path):
    folder = copy_of(FIXTURES / ASYMMETRIC_GPTQ, tmp_path)
    scheme(format=None, checkpoint_format=None)(folder)
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert Checkpoint(folder, None).quantization.layout == "gptq_v2"


def test_another_module_s_rule_excuses_no_missing_g_idx(tmp_path):
    folder = copy_of(FIXTURES / "gptq_mixtral_4b_actorder", tmp_path)
    scheme(dynamic={"+:lm_head": {"desc_act": False}})(folder)
    moefuse.load(folder)
    without("model.layers.0.mlp.experts.1.down_proj.g_idx")(folder)
    with pytest.raises(moefuse.CheckpointError, match=r"down_proj\.g_idx is missing"):
        moefuse.load(folder)


@pytest.mark.parametrize(
    ("target", "loads"), [("lm_head", False), ("re:.*0.self_attn.v_proj", True)]
)
def test_only_a_module_s_own_rule_excuses_missing_zero_points(tmp_path, target, loads):
    def add_symmetric_group(fields):
        groups = fields["quantization_config"]["config_groups"]
        weights = groups["group_0"]["weights"] | {"symmetric": True}
        groups["group_1"] = {"targets": [target], "weights": weights}

    folder = copy_of(FIXTURES / COMPRESSED, tmp_path)
    change_config(folder, add_symmetric_group)
    without("model.layers.0.self_attn.v_proj.weight_zero_point")(folder)
    if loads:
        assert "symmetric" in repr(moefuse.load(folder).model.layers[0].self_attn.v_proj)
    else:
        with pytest.raises(moefuse.CheckpointError, match="weight_zero_point is missing"):
            moefuse.load(folder)


@pytest.mark.parametrize(("key", "value"), [("sym", True), ("checkpoint_format", "gptq_v2")])
def test_configs_that_disagree_on_the_zero_points_are_refused(tmp_path, key, value):
    folder = copy_of(FIXTURES / ASYMMETRIC_GPTQ, tmp_path)
    (folder / "quantize_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(moefuse.CheckpointError, match=f"disagree on {key}"):
        moefuse.load(folder)
