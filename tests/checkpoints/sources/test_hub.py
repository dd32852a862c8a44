"""A model on the hub behaves as its folder does, and no more is downloaded than is used."""

import json
import re

import pytest
from huggingface_hub import constants, errors, snapshot_download

import moefuse
from tests.support.altered_checkpoints import DAMAGE, HARMLESS, SHARDED
from tests.support.checkpoint_files import FIXTURES, copy_of, expected
from tests.support.mock_hub import COMMIT, HUB_ID, serving
from tests.support.models import relative_error

pytestmark = pytest.mark.usefixtures("cpu_kernels")

_SHARDS = [f"model-0000{number}-of-00005.safetensors" for number in range(1, 6)]
DOWNLOADS = {
    "windows": ["model.safetensors"],
    "stale-index": ["4bit.safetensors"],
    "stale-index-beside-one-file": ["model.safetensors"],
    "stale-index-of-other-shards": _SHARDS,
    "index-of-one-file-and-another": ["head.safetensors", "model.safetensors"],
    "unnumbered-parts": ["weights_part0.SAFETENSORS", "weights_part1.SAFETENSORS"],
    "chosen-file": ["best.safetensors"],
    "format-of-skipped-tensors": ["model.safetensors"],
    "unrelated-files": ["4bit.safetensors"],
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as server:
        yield server


def published(hub, tmp_path, source, change):
    folder = copy_of(FIXTURES / source, tmp_path)
    change(folder)
    hub.publish(folder)
    return folder


def assert_loads(folder, **options):
    model = moefuse.load(HUB_ID, device="cpu", activation_dtype="float", **options)
    ids, logits = expected(folder)
    assert relative_error(model(ids).logits, logits) < 1e-4


@pytest.mark.parametrize(("case", "downloads"), DOWNLOADS.items(), ids=DOWNLOADS)
def test_only_the_weights_in_use_are_fetched(hub, command, tmp_path, monkeypatch, case, downloads):
    folder = published(hub, tmp_path, *HARMLESS[case])
    remote, local = (json.loads(command("inspect", it, "--json")[1]) for it in (HUB_ID, folder))
    assert remote == local | {"model": HUB_ID, "free_bytes": remote["free_bytes"]}
    assert hub.downloaded_weights() == []
    assert_loads(folder)
    assert hub.downloaded_weights() == downloads
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(folder)


def test_everything_comes_from_the_commit_that_the_revision_named_at_first(hub):
    hub.publish(FIXTURES / SHARDED)
    assert_loads(FIXTURES / SHARDED, revision="v1")
    assert [revision for revision in hub.revisions if revision != COMMIT] == ["v1"]
    assert hub.downloaded_weights() == _SHARDS


@pytest.mark.parametrize(
    "case",
    ["no-shard", "no-shard-or-index", "no-shards", "two-models", "outside", "gemv", "adapter"],
)
def test_damage_is_named_before_any_weights_are_fetched(hub, tmp_path, case):
    source, damage, message = DAMAGE[case]
    published(hub, tmp_path, source, damage)
    with pytest.raises(moefuse.CheckpointError, match=re.escape(message)):
        moefuse.load(HUB_ID)
    assert hub.downloaded_weights() == []


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(("name", "message"), [("a.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_kinds_of_file_are_named(hub, name, message, has_config):
    hub.files = {name: b"other", "tokenizer.json": b"{}"}
    if has_config:
        hub.files["config.json"] = (FIXTURES / SHARDED / "config.json").read_bytes()
    with pytest.raises(moefuse.CheckpointError, match=f"{name} is a {message}"):
        moefuse.load(HUB_ID)


@pytest.mark.parametrize(
    "path", ["/api/models/owner/name(/revision/main)?$", "/tree/", r"\.safetensors$"]
)
def test_a_busy_hub_is_asked_again(hub, command, monkeypatch, path):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.publish(FIXTURES / SHARDED)
    hub.busy = path, [503, 429, 502]
    assert command("inspect", HUB_ID, "--device", "cpu")[0] == 0
    assert hub.busy == (path, [])


def test_transformers_keywords_reach_every_request(hub, tmp_path):
    hub.publish(FIXTURES / SHARDED)
    hub.files = {f"int[4]/{name}": data for name, data in hub.files.items()}
    hub.files["model.safetensors"], hub.token = b"another model", "made-up"
    place = {"cache_dir": tmp_path / "own", "subfolder": "int[4]"}
    with pytest.raises(moefuse.CheckpointError, match="the cache lacks"):
        moefuse.load(HUB_ID, token=hub.token, local_files_only=True, **place)
    with pytest.raises(moefuse.CheckpointError):
        moefuse.load(HUB_ID, **place)
    assert hub.downloads == []
    assert_loads(FIXTURES / SHARDED, token=hub.token, **place)
    assert hub.downloaded_weights() == [f"int[4]/{shard}" for shard in _SHARDS]
    assert not list((tmp_path / "cache").glob("models--*"))
    hub.busy = ".", [404]
    assert_loads(FIXTURES / SHARDED, token=hub.token, local_files_only=True, **place)
    assert hub.busy[1] == [404], "the hub was asked"


def test_a_download_counts_its_bytes(hub, monkeypatch):
    hub.publish(FIXTURES / SHARDED)
    counts = []
    monkeypatch.setattr("moefuse.checkpoints.sources.hub.format_bytes", counts.append)
    assert_loads(FIXTURES / SHARDED)
    assert max(counts) == sum(len(hub.files[shard]) for shard in _SHARDS)


def cached_without(hub, monkeypatch, name, source):
    hub.publish(FIXTURES / source)
    hub.files.setdefault(name, b"{}")
    snapshot_download(HUB_ID, ignore_patterns=name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


knows_what_it_lacks = pytest.mark.skipif(
    not hasattr(errors, "IncompleteSnapshotError"), reason="this release keeps no list of files"
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["merges.txt", "quantize_config.json"])
def test_an_offline_cache_may_lack_an_optional_file(hub, monkeypatch, name):
    cached_without(hub, monkeypatch, name, SHARDED)
    assert_loads(FIXTURES / SHARDED)


@knows_what_it_lacks
def test_a_missing_file_that_may_matter_is_named(hub, monkeypatch):
    cached_without(hub, monkeypatch, "generation_config.json", SHARDED)
    with pytest.warns(UserWarning, match="without its generation_config.json$"):
        assert_loads(FIXTURES / SHARDED)


@knows_what_it_lacks
def test_an_adapter_that_was_never_fetched_is_refused_offline_too(hub, monkeypatch):
    cached_without(hub, monkeypatch, "adapter_config.json", SHARDED)
    with pytest.raises(moefuse.CheckpointError, match="PEFT adapter"):
        moefuse.load(HUB_ID)
