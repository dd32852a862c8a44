"""Clients that are too large for the test environment. They are run from the PATH, and offline."""

import json
import os
import subprocess
import tempfile
from pathlib import Path


def run_offline(command, folder):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    environment = os.environ | offline | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run(list(map(str, command)), env=environment, check=True, timeout=900)


def run_guidellm(url, route, profile, count, data, seed=0):
    """Its metrics. It takes the tokenizer from the model that the server names."""
    os.environ.setdefault("GUIDELLM__MAX_WORKER_PROCESSES", "1")  # each takes seconds to start
    with tempfile.TemporaryDirectory() as name:
        report = Path(name) / "report.json"
        options = {
            "--backend": f"kind=openai_http,target={url},request_format={route}",
            "--profile": f"kind={profile}",
            "--constraint": f"kind=max_requests,count={count}",
            "--data": data,
            "--data-loader": f"kind=pytorch,samples={count}",
            "--seed": f"kind=static,value={seed}",
            "--output": f"kind=json,path={report}",
        }
        pairs = (part for pair in options.items() for part in pair)
        run_offline(["guidellm", "run", "--disable-console", *pairs], report.parent)
        (benchmark,) = json.loads(report.read_text())["benchmarks"]
    return benchmark["metrics"]
