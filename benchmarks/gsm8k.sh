#!/usr/bin/env bash
# Scores a running server with lm-eval's GSM8K task: the first 100 problems of the test split, with
# its last five as the shots.
#
#   benchmarks/gsm8k.sh test.jsonl http://127.0.0.1:8000 [ARGUMENTS FOR lm_eval]
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
head -n 100 "$1" >"$folder/problems.jsonl"
tail -n 5 "$1" >"$folder/shots.jsonl"
tasks=$(python -c 'import importlib.util as u; print(u.find_spec("lm_eval").submodule_search_locations[0])')/tasks
cat >"$folder/task.yaml" <<TASK
include: $tasks/gsm8k/gsm8k.yaml
task: gsm8k_100
dataset_path: json
dataset_name: null
dataset_kwargs: {data_files: {test: $folder/problems.jsonl, train: $folder/shots.jsonl}}
fewshot_config: {sampler: first_n}
TASK

HF_DATASETS_OFFLINE=1 HF_DATASETS_CACHE=$folder/cache lm_eval --model local-completions \
    --model_args "base_url=$2/v1/completions,tokenizer_backend=None,num_concurrent=25,timeout=3600" \
    --tasks "$folder/task.yaml" "${@:3}"
