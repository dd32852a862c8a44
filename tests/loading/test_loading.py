"""`moefuse.load` on unquantized models of each family, against stock transformers."""

import io
import sys

import pytest
import torch
from transformers import AutoTokenizer, pipeline

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.hf.text import Codec
from moefuse.hf.tokenizer import load_tokenizer
from tests.support.checkpoint_files import FIXTURES, add_tokenizer, change_config, change_tensors
from tests.support.models import FAMILIES, greedy_tokens, relative_error, save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3).view(2, 15)


def load(folder, **options):
    return moefuse.load(folder, device="cpu", **options)


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_stock_transformers(tmp_path, family):
    stock = save_random_model(tmp_path, family)
    model = load(tmp_path)
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 1e-5
    assert greedy_tokens(model, [5, 6, 7], 6) == greedy_tokens(stock, [5, 6, 7], 6)


def test_stacked_experts_load_like_separate_ones(tmp_path):
    stock = save_random_model(tmp_path, "qwen3_moe")
    stock.save_pretrained(tmp_path, save_original_format=False)
    assert relative_error(load(tmp_path)(IDS).logits, stock(IDS).logits) < 1e-5


def test_the_model_is_a_transformers_model(tmp_path):
    stock = save_random_model(tmp_path, "qwen2_moe")
    add_tokenizer(tmp_path, 96)
    model = load(tmp_path)
    ours, theirs = (each(IDS, output_router_logits=True).router_logits for each in (model, stock))
    assert relative_error(torch.stack(ours), torch.stack(theirs)) < 1e-5
    tokenizer = load_tokenizer(Checkpoint(tmp_path, None))
    ours, theirs = (
        pipeline("text-generation", each, tokenizer=tokenizer, device="cpu")(
            "w5 w6", max_new_tokens=4, do_sample=False
        )
        for each in (model, stock)
    )
    assert ours == theirs
    with pytest.raises((RuntimeError, ValueError)):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("scheme", ["int4", "int8", "int4-g32-sym"])
def test_quantizing_while_loading_changes_the_weights_by_their_rounding(tmp_path, scheme):
    stock = save_random_model(tmp_path, "mixtral")
    model = load(tmp_path, quantize=scheme)
    # Evenly spaced levels over 6 standard deviations leave a rounding error of step / sqrt(12).
    rounding = 6 / (15 if "int4" in scheme else 255) / 12**0.5
    for ours, theirs in zip(model.model.layers, stock.model.layers, strict=True):
        gate, up, down = ours.mlp.experts.experts.dequantize()
        given = theirs.mlp.experts
        assert (
            rounding / 4 < relative_error(torch.cat([gate, up], 1), given.gate_up_proj) < rounding
        )
        assert rounding / 4 < relative_error(down, given.down_proj) < rounding
        assert torch.equal(ours.mlp.router.weight, theirs.mlp.gate.weight)
    by_token = (model(IDS).logits - stock(IDS).logits).norm(dim=-1) / stock(IDS).logits.norm(dim=-1)
    assert by_token.median() < 4 * rounding + 0.02  # int8 activations add their own
    assert stored_bytes(model) < 0.35 * stored_bytes(stock)


def test_loading_on_several_threads_gives_the_same_model_and_keeps_the_thread_count(tmp_path):
    save_random_model(tmp_path, "qwen2_moe")
    original, buffers = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            buffers.append(list(load(tmp_path, quantize="int4").buffers()))
        change_tensors(tmp_path, lambda all: all.pop("model.layers.0.self_attn.k_proj.weight"))
        with pytest.raises(moefuse.CheckpointError, match="k_proj"):
            load(tmp_path)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original)
    torch.testing.assert_close(*buffers, rtol=0, atol=0)


def test_a_weight_that_cannot_be_quantized_is_named(tmp_path):
    save_random_model(tmp_path, "llama")
    name = "model.layers.1.mlp.up_proj"
    change_tensors(tmp_path, lambda tensors: tensors[f"{name}.weight"][0].fill_(torch.inf))
    with pytest.raises(moefuse.CheckpointError, match=name):
        load(tmp_path, quantize="int4")


def test_a_quantized_checkpoint_is_not_quantized_again():
    with pytest.raises(ValueError, match="already quantized"):
        load(FIXTURES / "gptq_qwen2_moe_4b", quantize="int4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jetmoe", "num_key_value_heads": 2}, "'jetmoe' is not supported"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "own code"),
        ({"hidden_act": "tanh"}, "hidden_act"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 3}, "groups=3"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path, changes, message):
    save_random_model(tmp_path, "deepseek_v3")
    change_config(tmp_path, lambda config: config.update(changes))
    with pytest.raises(moefuse.CheckpointError, match=message):
        load(tmp_path)


def test_a_stock_router_with_another_rule_is_noticed(tmp_path, monkeypatch):
    router = type(save_random_model(tmp_path, "mixtral").model.layers[0].mlp.gate)
    forward = router.forward
    monkeypatch.setattr(router, "forward", lambda self, x: forward(self, 2 * x))
    with pytest.raises(moefuse.CheckpointError, match=router.__name__):
        load(tmp_path)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, capsys, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("moefuse.progress._TICK_SECONDS", 0.001)  # or so quick a load shows nothing
    load(FIXTURES / "awq_deepseek_v2_g64")
    assert ("Loading weights" in screen.getvalue()) if is_terminal else screen.getvalue() == ""
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_may_have_a_byte_order_mark(command, tmp_path, encoding):
    source, out = tmp_path / "source", tmp_path / "out"
    stock = save_random_model(source, "mixtral")
    add_tokenizer(source, 96)
    (source / "special_tokens_map.json").write_text('{"eos_token": "w9"}')
    (source / "chat_template.jinja").write_text("w7 {{ messages[0].content }}")
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert relative_error(load(source)(IDS).logits, stock(IDS).logits) < 1e-5
    assert command("quantize", source, out, "--device", "cpu")[0] == 0
    codec, stock_tokenizer = Codec(Checkpoint(source, None)), AutoTokenizer.from_pretrained(out)
    asked = stock_tokenizer.apply_chat_template([{"role": "user", "content": "w5 w6"}]).input_ids
    assert codec.encode_prompt("w5 w6") == asked == [7, 5, 6]
    assert codec.tokenizer.eos_token_id == stock_tokenizer.eos_token_id == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [("version https://git-lfs", "is a Git LFS pointer"), ('{"model', "is not valid JSON")],
)
def test_a_damaged_tokenizer_file_is_named(tmp_path, text, message):
    save_random_model(tmp_path, "llama")
    add_tokenizer(tmp_path, 96)
    (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(moefuse.CheckpointError, match=f"tokenizer.json {message}"):
        load_tokenizer(Checkpoint(tmp_path, None))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])  # the second ties its head
def test_packed_weights_count_as_parameters(tmp_path, family):
    stock = save_random_model(tmp_path, family)
    model = moefuse.load(tmp_path, device="cpu", quantize="int4")
    for options in {}, {"exclude_embeddings": True}:
        assert model.num_parameters(**options) == stock.num_parameters(**options)


def test_a_subfolder_of_a_folder(cpu_kernels):
    assert moefuse.load(FIXTURES, subfolder="gptq_qwen2_moe_4b").config.model_type == "qwen2_moe"
    with pytest.raises(moefuse.CheckpointError, match="has no subfolder int4"):
        moefuse.load(FIXTURES, subfolder="int4")
    with pytest.raises(ValueError, match="subfolder must lie within"):
        moefuse.load(FIXTURES, subfolder="../stored")


@pytest.mark.parametrize(
    ("keyword", "words"),
    [
        ("device_map", "pass device="),
        ("torch_dtype", "pass dtype"),
        ("load_in_4bit", "pass quantize="),
        ("trust_remote_code", "leave it out"),
        ("colour", "takes no 'colour'"),
    ],
)
def test_transformers_other_keywords_say_what_to_pass(keyword, words):
    with pytest.raises(TypeError, match=words):
        moefuse.load("no/such/folder", **{keyword: True})
