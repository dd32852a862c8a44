"""The `moefuse` command, as a user meets it."""

import io
import json
import resource
import subprocess
import sys
from unittest import mock

import pytest
import torch

import moefuse
from moefuse import dependencies
from moefuse.bench import layer as layer_bench
from moefuse.bench import machine
from moefuse.cli.printing import AnswerPrinter
from tests.support.checkpoint_files import FIXTURES, add_tokenizer, copy_of, expected
from tests.support.models import greedy_tokens, save_random_model
from tests.support.processes import MOEFUSE, said

EXACT = ("--device", "cpu", "--activation-dtype", "float")
SHAPE = ("--shape", "8,2,256,128")


@pytest.fixture
def mixtral(cpu_kernels, tmp_path):
    stock = save_random_model(tmp_path, "mixtral", sliding_window=None, eos_token_id=None)
    add_tokenizer(tmp_path, 96)
    return stock


@pytest.fixture
def known_machine(monkeypatch):
    """1 GB/s and 1 TOP/s, so that a floor can be worked out by hand."""
    monkeypatch.setattr(machine, "measure_machine", lambda _: machine.Machine("test", 1e9, 1e12))


def ids_in(text):
    return [int(word.removeprefix("w")) for word in text.split()]


def test_generate_prints_the_greedy_answer_and_names_the_backend(command, tmp_path, mixtral):
    status, out, err = command("generate", tmp_path, "w5 w9 w40", "--max-new-tokens", 9, *EXACT)
    assert (status, ids_in(out)) == (0, greedy_tokens(mixtral, [5, 9, 40], 9))
    assert any(path in err for path in ("AVX", "NEON", "portable"))
    assert "9 tokens (the limit) at" in err and "has no chat template" in err


@pytest.mark.parametrize("data", [b"w5 w9", b"\xef\xbb\xbfw5 w9\r\n"])
def test_generate_reads_a_prompt_from_standard_input(command, tmp_path, mixtral, monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    _, out, _ = command("generate", tmp_path, "-", "--max-new-tokens", 4, *EXACT)
    assert ids_in(out) == greedy_tokens(mixtral, [5, 9], 4)
    assert "standard input holds nothing" in command("generate", tmp_path, "-")[0]


def test_generate_follows_the_generation_config_but_stays_greedy(command, tmp_path, mixtral):
    rules = {"repetition_penalty": 1.4, "suppress_tokens": greedy_tokens(mixtral, [5, 9], 1)}
    answer = mixtral.generate(torch.tensor([[5, 9]]), max_new_tokens=8, **rules)[0, 2:].tolist()
    leftovers = {"cache_implementation": "gone", "num_return_sequences": 3, "max_length": 3}
    leftovers |= {"return_dict_in_generate": True, "do_sample": True, "temperature": 9}
    stop = {"stop_strings": [f"w{answer[4]} w{answer[5]}"]}
    (tmp_path / "generation_config.json").write_text(json.dumps(rules | leftovers | stop))
    status, out, err = command("generate", tmp_path, "w5 w9", *EXACT)
    assert (status, ids_in(out)) == (0, answer[:4]) and "Answer: 6 tokens at" in err


def test_an_answer_cannot_drive_the_terminal(capsys):
    printer = AnswerPrinter()
    for piece in "a\x1b[2J\x9b\x07", "b\r", "c\r", "\n\té\b":
        printer.write(piece)
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\x07b\\rc\r\n\té\\x08"


def test_generate_applies_the_chat_template_and_stops_at_the_end(command, tmp_path, mixtral):
    template = "w7 {{ messages[0].content }}{% if add_generation_prompt %} w8{% endif %}"
    add_tokenizer(tmp_path, 96, chat_template=template)
    answer = greedy_tokens(mixtral, [7, 5, 8], 6)
    settings = {"eos_token_id": [answer[-1]], "do_sample": True, "temperature": 9.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    _, out, _ = command("generate", tmp_path, "w5", *EXACT)
    assert ids_in(out) == answer[: answer.index(answer[-1])]


def test_generate_keeps_within_the_models_length(command, tmp_path, mixtral):
    _, out, _ = command("generate", tmp_path, "w5 w9", "--max-model-len", 5, *EXACT)
    assert len(ids_in(out)) == 3
    assert "--max-model-len" in command("generate", tmp_path, "w5 w9", "--max-model-len", 2)[0]
    assert "the prompt is empty" in command("generate", tmp_path, "")[0]


def test_generate_names_what_keeps_it_from_answering(command, tmp_path, mixtral):
    assert "not valid UTF-8" in command("generate", tmp_path, "w5 \udcff")[0]
    mixtral.model.layers[0].self_attn.o_proj.weight.data[0, 0] = torch.nan
    mixtral.save_pretrained(tmp_path)
    message, out, _ = command("generate", tmp_path, "w5 w9")
    assert "logits are not finite" in message and not out.strip()
    (tmp_path / "chat_template.jinja").write_text("{% for")
    assert "chat_template.jinja does not parse" in command("generate", tmp_path, "w5 w9")[0]


def test_generate_runs_a_quantized_checkpoint(command, tmp_path):
    folder = copy_of(FIXTURES / "gptq_qwen2_moe_4b", tmp_path)
    add_tokenizer(folder, 256)
    ids, logits = expected(folder)
    prompt = " ".join(f"w{id}" for id in ids[0].tolist())
    status, out, err = command("generate", folder, prompt, "--max-new-tokens", 4)
    assert status == 0
    assert logits[0, -1, ids_in(out)[0]] > logits[0, -1].max() - 0.1 * logits.std()
    assert ("CUDA graph" in err) == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "no/such/folder", "hi"), "neither a folder nor a hub id"),
        (("generate", FIXTURES / "gptq_qwen2_moe_4b", "hi"), "has no tokenizer.json"),
        (("generate", FIXTURES, "hi", "--quantize", "int5"), "'int4' or 'int8'"),
        (
            ("generate", FIXTURES / "gptq_qwen2_moe_4b", "hi", "--device", "cuda:99"),
            "there is no device",
        ),
        (("generate", FIXTURES, "hi", "--dtype", "int8"), "dtype must be"),
        (("bench", "layer"), "give a MODEL, or a --shape"),
        (("bench", "layer", "--shape", "8,2,64"), "experts,top-k,hidden,width"),
        (("bench", "layer", "--shape", "2,8,64,64"), "top_k=8 is more than"),
        (("bench", "layer", "--shape", "1000,8,70000,70000"), "needs at least 29.40 TB"),
        (("bench", "layer", *SHAPE, "--tokens", 10**11), "needs at least"),
        (("bench", "layer", *SHAPE, "--tokens", "1,0"), "positive integers"),
        (("bench", "layer", *SHAPE, "--mode", "fast"), "fused or apart or routing"),
        (("bench", "layer", *SHAPE, "--plot", "chart.doc"), ".png"),
        (("bench", "latency", FIXTURES, "--input-len", "1,2", "--output-len", "1,2,3"), "equally"),
        (("bench", "latency", FIXTURES / "gptq_qwen2_moe_4b", "--input-len", 9999), "max-model"),
        (("bench", "latency", FIXTURES / "gptq_qwen2_moe_4b", "--load-format", "dummy"), "scheme"),
    ],
)
def test_a_mistake_gets_one_line(command, known_machine, arguments, message):
    status, *_ = command(*arguments)
    assert status.startswith("moefuse: error: ")
    assert message in status
    assert "\n" not in status


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_help_imports_no_large_library():
    imported = imported_by("-m", "moefuse", "bench", "layer", "--help")
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "triton", "numpy", "fastapi"}


def test_importing_the_package_loads_neither_triton_nor_transformers():
    assert not imported_by("-c", "import moefuse") & {"torch", "transformers", "triton"}


def test_the_layers_run_without_transformers(cpu_kernels):
    script = (
        "import torch, moefuse; w = torch.ones(2, 64, 64); "
        "experts = moefuse.Experts.from_dense(w, w, w); "
        "moefuse.FusedMoE(moefuse.Routing(1), experts)(w[0], w[0, :, :2])"
    )
    imported = imported_by("-c", script)
    assert "torch" in imported
    assert not imported & {"transformers", "triton"}


@pytest.mark.parametrize(
    "name",
    ["", "generate", "serve", "inspect", "quantize", "bench", "bench layer", "bench latency"],
)
def test_help_answers_within_a_second(name):
    """In processor time, which other work on the machine does not stretch."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    text = subprocess.check_output([*MOEFUSE, *name.split(), "--help"], text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert text.startswith(f"Usage: moefuse {name}")
    assert sum(after[:2]) - sum(before[:2]) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "model"), "Missing argument"),
        (("generate", "model", "hi", "--threads", 0), "--threads"),
        (("serve", "model", "--load-format", "gguf"), "dummy"),
    ],
)
def test_a_wrong_command_line_gets_the_usage(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2
    assert err.startswith("Usage:")
    assert message in err


@pytest.mark.parametrize(
    ("sabotage", "problem"),
    [
        ("sys.modules['transformers'] = None", "it is not installed"),
        (
            "m.version = lambda n, real=m.version: '5.9.1' if n == 'transformers' else real(n)",
            "5.9.1",
        ),
    ],
    ids=["missing", "old"],
)
def test_a_bad_dependency_gets_its_install_command(sabotage, problem):
    script = f"import sys, importlib.metadata as m\n{sabotage}\nimport moefuse.__main__"
    arguments = [sys.executable, "-c", script, "generate", "owner/model", "hi"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    (line,) = said(result.stderr)
    assert result.returncode == 1
    assert problem in line
    assert line.endswith("pip install --upgrade 'transformers>=5.17'")


def test_required_versions_are_those_that_the_package_declares():
    declared = (FIXTURES.parents[1] / "pyproject.toml").read_text()
    for package, oldest in dependencies.OLDEST_VERSIONS.items():
        assert f'"{package}>={oldest}' in declared


def test_bench_layer_times_every_combination(command, known_machine, tmp_path):
    lists = "--tokens", "1,40", "--quantize", "int4-g64,none", "--mode", "fused,apart,routing"
    chart = tmp_path / "chart.png"
    status, out, err = command(
        "bench", "layer", *SHAPE, *lists, "--dtype", "bfloat16", "--json", "--plot", chart
    )
    rows = {(row["weights"], row["mode"], row["tokens"]): row for row in json.loads(out)["rows"]}
    assert (status, len(rows)) == (0, 10)
    for row in rows.values():
        assert 0 < row["microseconds"]["p10"] <= row["microseconds"]["p90"]
    values, activations = 2 * 3 * 256 * 128, 2 * 256 * 2
    for weights, bits in ("int4-g64", 4 + 20 / 64), ("bfloat16", 16):
        floor = rows[weights, "fused", 1]["floor_microseconds"]
        assert floor == pytest.approx((values * bits / 8 + activations) / 1e3)
    assert "median" in err
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flag", [(), ("--batch-invariant",)])
def test_batch_invariant_reaches_the_layers(command, known_machine, tmp_path, mixtral, flag):
    stock = moefuse.Experts._set_batch_invariant
    for arguments in (
        ("generate", tmp_path, "w5", "--max-new-tokens", 2, "--device", "cpu"),
        ("bench", "layer", *SHAPE, "--tokens", 1, "--device", "cpu"),
    ):
        with mock.patch.object(moefuse.Experts, stock.__name__, autospec=True) as spy:
            spy.side_effect = stock
            assert command(*arguments, *flag)[0] == 0
        assert any(call.args[1] for call in spy.call_args_list) == bool(flag)


def test_bench_layer_keeps_its_columns_under_a_long_scheme(command, known_machine):
    schemes = "int4-g128-sym-shuffled,none"
    _, out, _ = command("bench", "layer", *SHAPE, "--tokens", 1, "--quantize", schemes)
    headings, *rows = out.splitlines()[-3:]
    assert [row.index("fused") for row in rows] == [headings.index("mode")] * 2
    assert rows[0].split()[0] == "int4-g128-sym-shuffled"


def test_bench_layer_takes_a_models_shape_and_routing(command, known_machine):
    folder = FIXTURES / "ct_deepseek_v3_w4a16_g32"
    config = json.loads((folder / "config.json").read_text())
    _, out, _ = command("bench", "layer", folder, "--tokens", 3, "--mode", "apart", "--json")
    (row,) = json.loads(out)["rows"]
    assert (row["experts"], row["width"]) == (
        config["n_routed_experts"],
        config["moe_intermediate_size"],
    )


@pytest.mark.parametrize("mode", ["apart", "routing"])
def test_bench_layer_refuses_to_time_a_wrong_result(command, known_machine, monkeypatch, mode):
    right = layer_bench.ops.fused_topk

    def one_token_wrong(*arguments, **options):
        weights, ids = right(*arguments, **options)
        weights[-1] *= 1.1
        return weights, ids

    monkeypatch.setattr(layer_bench.ops, "fused_topk", one_token_wrong)
    status, out, _ = command("bench", "layer", *SHAPE, "--tokens", 50, "--mode", mode)
    assert "relative error" in status
    assert "median" not in out


def test_bench_layer_allows_what_rounding_does_to_a_narrow_layer(command, known_machine):
    flags = "--shape", "8,1,64,16", "--tokens", 2048, "--device", "cpu", "--json"
    status, out, _ = command("bench", "layer", *flags)
    assert not status and 0.04 < json.loads(out)["rows"][0]["error"] < 0.09


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_bench_latency_needs_only_a_config(command, known_machine, tmp_path, family):
    save_random_model(tmp_path, family, eos_token_id=list(range(96)))  # no answer may end early
    (tmp_path / "model.safetensors").unlink()
    chart = tmp_path / "chart.svg"
    status, out, _ = command(
        *("bench", "latency", tmp_path, "--load-format", "dummy", "--quantize", "int4"),
        *("--input-len", "5,9", "--output-len", "6,1", "--num-iters", 2, "--json", "--plot", chart),
    )
    several, single = json.loads(out)["rows"]
    assert (status, several["input_len"], single["input_len"]) == (0, 5, 9)
    assert several["seconds"]["p50"] > several["first_token_seconds"]["p50"] > 0
    assert several["output_token_seconds"]["p50"] > 0
    assert single["output_token_seconds"] is None
    assert "<svg" in chart.read_text()


def test_latency_floor_counts_the_weights_that_a_token_reads(command, known_machine, tmp_path):
    save_random_model(tmp_path, "mixtral", vocab_size=128)
    lengths = "--input-len", 2, "--output-len", 2, "--dtype", "bfloat16", "--load-format", "dummy"
    (row,) = json.loads(command("bench", "latency", tmp_path, *lengths, "--json")[1])["rows"]
    attention, two_experts, head = 128 * 64 * (4 + 2 + 2 + 4), 2 * 3 * 128 * 128, 128 * 128
    values = 2 * (attention + two_experts) + head
    assert row["output_token_floor_seconds"] == pytest.approx(2 * values / 1e9, rel=0.01)


def test_the_machines_limits_are_plausible():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    measured = machine.measure_machine(device)
    assert 1e8 < measured.bytes_per_second < 2e13
    assert 1e9 < measured.operations_per_second < 1e16


def test_full_checkpoint_benchmark(tmp_path):
    save_random_model(tmp_path, "deepseek_v2")
    script = FIXTURES.parents[1] / "benchmarks" / "full_checkpoint.py"
    lengths = "--input-len", "4", "--output-len", "4"
    subprocess.check_call([sys.executable, script, tmp_path, *lengths, "--json", tmp_path / "out"])
    report = json.loads((tmp_path / "out").read_text())
    assert report["resident_bytes"] > 0.8 * report["checkpoint_bytes"] > 0
    assert len(report["latency"]) == 1
