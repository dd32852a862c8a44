"""The share of experts that miss the GPU's cache, on routing recorded from Granite. Needs no GPU.

    python benchmarks/expert_cache.py wiki.test.raw

The model reads 512 tokens from each of six places in that text, and from six modules of Python's
library. Each token's choices are then put to the cache, layer by layer, as in decoding.
"""

import argparse
import math
import sysconfig
from collections import OrderedDict
from pathlib import Path

import torch
from cpu_support import GRANITE
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer

import moefuse
from moefuse.backends.cpu.core import _core

TOKENS, CHARACTERS, EXPERTS = 512, 6000, 32
MODULES = "argparse", "dataclasses", "difflib", "tarfile", "statistics", "ipaddress"
FETCHING, SHARING = (1, math.inf, 0), (1, 0.5, 0)  # the latter's CPU is twice as fast as its bus


@torch.inference_mode()
def record(documents: list[str]) -> Tensor:
    """[documents, tokens, layers, K]"""
    model, tokenizer = (
        moefuse.load(GRANITE, quantize="int8"),
        AutoTokenizer.from_pretrained(GRANITE),
    )
    chosen: list[Tensor] = []
    for layer in (each for each in model.modules() if isinstance(each, moefuse.FusedMoE)):
        layer.register_forward_pre_hook(
            lambda own, given: chosen.append(given[1].topk(own.routing.top_k).indices)
        )
    for document in documents:
        model(torch.tensor([tokenizer(document).input_ids[:TOKENS]]), logits_to_keep=1)
    return torch.stack(chosen).unflatten(0, (len(documents), -1)).transpose(1, 2)


def numbered(routes: Tensor) -> Tensor:
    """With a number of its own for each expert of each layer."""
    return routes + EXPERTS * torch.arange(routes.shape[1])[:, None]


def fixed(routes: Tensor, slots: int, profile: Tensor | None) -> float:
    """Each layer's first experts or, given a profile, those that it used most."""
    every = torch.arange(EXPERTS * routes.shape[1])
    worth = (
        -(every % EXPERTS)
        if profile is None
        else numbered(profile).flatten().bincount(minlength=len(every))
    )
    return 1 - torch.isin(numbered(routes), worth.topk(slots).indices).float().mean().item()


def least_recently_used(routes: Tensor, slots: int) -> float:
    held, misses = OrderedDict(), 0
    for experts in numbered(routes).flatten(0, 1).tolist():
        misses += sum(held.pop(expert, True) for expert in experts)
        held.update(dict.fromkeys(experts, False))
        while len(held) > slots:
            held.popitem(last=False)
    return misses / routes.numel()


def ours(routes: Tensor, slots: int, costs: tuple[float, float, float]) -> float:
    _, layers, top_k = routes.shape
    pool, plan = _core.SlotPool([EXPERTS] * layers, slots), torch.empty(99, dtype=torch.int32)
    misses = sum(
        pool.plan(layer, uses, 1, (1, top_k, False), costs, plan)[1]
        for token in routes
        for layer, uses in enumerate(functional.one_hot(token, EXPERTS).sum(1).tolist())
    )
    return misses / routes.numel()


def report(recorded: Tensor) -> None:
    text, code = (each.flatten(0, 1) for each in recorded.chunk(2))
    rules = {
        "Fixed: each layer's first": lambda routes, other, slots: fixed(routes, slots, None),
        "Fixed: the most used on the other": lambda routes, other, slots: fixed(
            routes, slots, other
        ),
        "Least recently used": lambda routes, other, slots: least_recently_used(routes, slots),
        "Ours, fetching every miss": lambda routes, other, slots: ours(routes, slots, FETCHING),
        "Ours, beside the CPU": lambda routes, other, slots: ours(routes, slots, SHARING),
    }
    print(f"{'':<36}{'1/4 text':>10}{'1/4 code':>10}{'1/2 text':>10}{'1/2 code':>10}")
    for name, rule in rules.items():
        sizes = (EXPERTS * text.shape[1] // parts for parts in (4, 2))
        rates = (rule(*pair, slots) for slots in sizes for pair in ((text, code), (code, text)))
        print(f"{name:<36}" + "".join(f"{rate:>10.1%}" for rate in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's raw test file")
    text, library = parser.parse_args().text.read_text(), Path(sysconfig.get_path("stdlib"))
    places = [text[part * len(text) // len(MODULES) :] for part in range(len(MODULES))]
    sources = [(library / f"{name}.py").read_text()[8000:] for name in MODULES]  # past the licence
    report(record([document[:CHARACTERS] for document in places + sources]))


if __name__ == "__main__":
    main()
