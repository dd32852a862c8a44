"""Granite's time to its first token and its memory, quantized while loading and beforehand.

    python benchmarks/cpu_startup.py

Each start is a new process with the files in the page cache. The clock starts once torch and
transformers' model code are imported, and runs through importing moefuse and the tokenizer.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from cpu_support import GRANITE
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor

from moefuse import formats
from moefuse.layers.packing import quantize

START = """
import re, sys, time
import torch
from transformers import AutoTokenizer, GraniteMoeForCausalLM

start = time.perf_counter()
import moefuse

model = moefuse.load(sys.argv[1], device="cpu", quantize=sys.argv[2] or None)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model.generate(**prompt, max_new_tokens=1)
seconds = time.perf_counter() - start
model.generate(**prompt, max_new_tokens=64)
weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{seconds:.1f} | {weights / 1e6:.0f} | {peak / 1e6:.0f}")
"""


def as_gptq(name: str, weight: Tensor) -> dict[str, Tensor]:
    def words(codes: Tensor) -> Tensor:
        return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)

    rounded = quantize(weight.half(), formats.parse_scheme("int4-g128"))
    return {
        f"{name}.qweight": words(rounded.codes).T.contiguous(),
        f"{name}.qzeros": words(rounded.zeros.T),
        f"{name}.scales": rounded.scales.T.contiguous(),
    }


def write_gptq(source: Path, folder: Path) -> None:
    tensors = {}
    for file in source.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            module = name.removesuffix(".weight")
            block, _, last = module.rpartition(".")
            if last.endswith("_proj"):
                tensors |= as_gptq(module, tensor)
            elif last in ("input_linear", "output_linear"):
                parts = ["gate_proj", "up_proj"] if last == "input_linear" else ["down_proj"]
                for expert, joined in enumerate(tensor):
                    for part, weight in zip(parts, joined.chunk(len(parts)), strict=True):
                        tensors |= as_gptq(f"{block}.experts.{expert}.{part}", weight)
            else:
                tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    for file in source.iterdir():
        if "safetensors" not in file.name and file.is_file():
            shutil.copyfile(file, folder / file.name)
    scheme = {"bits": 4, "group_size": 128, "sym": False, "checkpoint_format": "gptq_v2"}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", **scheme}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Checkpoint | Seconds to the first token | Weights, MB | Peak of the process, MB |")
    print("| --- " + "| ---: " * 3 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_gptq(Path(snapshot_download(GRANITE)), Path(folder))
        starts = {'bfloat16, `quantize="int4"`': (GRANITE, "int4"), "GPTQ int4": (folder, "")}
        for name, options in starts.items():
            for _ in range(arguments.rounds):
                command = [sys.executable, "-c", START, *options]
                row = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                print(f"| {name} | {row.strip()} |", flush=True)


if __name__ == "__main__":
    main()
