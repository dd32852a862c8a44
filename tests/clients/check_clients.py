"""Large clients against `moefuse serve`. `.ci/clients` installs them and runs this."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.clients import run_guidellm, run_offline
from tests.support.models import greedy_tokens
from tests.support.serving import KEY, save_chat_model, server_process
from tests.support.weather import weather_server

QUESTIONS = ["Two and two make", "The sky is", "Grüße aus", "One more question:"]
CHOICES = [" four", " blue", " Köln"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    stock, tokenizer = save_chat_model(folder)
    with server_process(folder, "--device", "cpu") as (_, url):
        yield url, folder, stock, tokenizer


def write_tasks(folder):
    rows = (json.dumps({"question": question, "label": 0}) for question in QUESTIONS)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "question",
    }
    tasks = {
        "writing": {
            "output_type": "generate_until",
            "doc_to_target": "question",
            "generation_kwargs": {"until": ["never"], "max_gen_toks": 12, "do_sample": False},
        },
        "choosing": {
            "output_type": "multiple_choice",
            "doc_to_target": "label",
            "doc_to_choice": CHOICES,
            "target_delimiter": "",
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))


def test_lm_eval_gets_stock_transformers_text_and_likelihoods(served, tmp_path):
    url, folder, stock, tokenizer = served
    write_tasks(tmp_path)
    model = (
        "--model",
        "local-completions",
        "--model_args",
        f"model={folder},base_url={url}/v1/completions",
    )
    tasks = "--tasks", "writing,choosing", "--include_path", tmp_path, "--batch_size", 3
    run_offline(["lm_eval", *model, *tasks, "--log_samples", "--output_path", tmp_path], tmp_path)

    def samples(task):
        (file,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        rows = sorted(
            map(json.loads, file.read_bytes().splitlines()), key=lambda row: row["doc_id"]
        )
        return zip(
            tokenizer(QUESTIONS).input_ids, (row["filtered_resps"] for row in rows), strict=True
        )

    for question, (text,) in samples("writing"):
        assert text == tokenizer.decode(
            greedy_tokens(stock, question, 12), skip_special_tokens=True
        )
    for question, answers in samples("choosing"):
        for choice, (likelihood, _) in zip(tokenizer(CHOICES).input_ids, answers, strict=True):
            logprobs = stock(torch.tensor([question + choice])).logits[0].log_softmax(1)
            expected = logprobs[len(question) - 1 : -1][range(len(choice)), choice].sum()
            assert float(likelihood) == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("route", "profile"),
    [("/v1/completions", "concurrent,streams=4"), ("/v1/chat/completions", "poisson,rate=10")],
)
def test_guidellm_reports_latency_and_throughput(served, route, profile):
    data = "kind=synthetic_text,prompt_tokens=40,output_tokens=30"
    metrics = run_guidellm(served[0], route, profile, 12, data)
    assert metrics["request_totals"]["successful"] == metrics["request_totals"]["total"] == 12
    assert metrics["output_token_count"]["successful"]["total_sum"] == 12 * 30
    times = "time_to_first_token_ms", "time_per_output_token_ms", "inter_token_latency_ms"
    for name in *times, "output_tokens_per_second":
        assert metrics[name]["successful"]["mean"] > 0


def test_the_clients_of_agents_finish_their_round_trips(tmp_path):
    with weather_server(tmp_path) as server, server.script():
        script = Path(__file__).with_name("agent_clients.py")
        run_offline(["python", script, server.url, KEY], tmp_path)
