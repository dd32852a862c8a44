"""Starts vLLM on a checkpoint, and compares it with `moefuse.load`."""

import contextlib
import json
import os

import torch
from transformers import AutoModelForImageTextToText
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.loading import Options, write_quantized
from tests.support.checkpoint_files import FIXTURES, change_config, copy_of, expected
from tests.support.models import relative_error, save_random_model

NEW_TOKENS = 12
FUSED, UNFUSED = {"MoefuseExpertsMethod, routing"}, {"MoefuseExpertsMethod"}
DENSE = {"MoefuseLinearMethod"}
# The published configs have these and vLLM needs them, but transformers does not write them.
DEEPSEEK_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
AUTO_ROUND["packing_format"] = "auto_round:auto_gptq"


def served_copy(source, parent):
    """vLLM takes every safetensors file in a folder for weights."""
    folder = copy_of(FIXTURES / source, parent)
    (folder / "expected.safetensors").unlink()
    if "deepseek_v3" in folder.name:
        change_config(folder, lambda config: config.update(DEEPSEEK_ROUTING))
    return folder


def engine_config(folder, **options):
    """As far as vLLM gets before it starts a worker."""
    _register(json.loads((folder / "config.json").read_text()))
    defaults = {"quantization": "moefuse", "max_model_len": 64, "skip_tokenizer_init": True}
    return EngineArgs(str(folder), **defaults | options).create_engine_config()


def _register(config):
    """Or vLLM would start a process just to look at the class, and import itself again there."""
    (architecture,) = config["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


@contextlib.contextmanager
def started(folder, **options):
    """`model` names it if it is to come from a hub."""
    defaults = {
        "model": str(folder),
        "quantization": "moefuse",
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 2,
        "max_logprobs": -1,
        "kv_cache_memory_bytes": 1 << 25,
        "gpu_memory_utilization": 0.05,
        # With this build's own operators, DeepSeek's logits are wrong even without the plugin.
        "compilation_config": {"custom_ops": ["none"]},
    }
    config = json.loads((folder / "config.json").read_text())
    # On a CPU, vLLM has latent attention for DeepSeek's own sizes only.
    os.environ["VLLM_MLA_DISABLE"] = str(int(config.get("kv_lora_rank") != 512))
    _register(config)
    llm = None
    try:
        llm = LLM(**defaults | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def answers(llm, prompts, count=NEW_TOKENS):
    """Each prompt's greedy tokens, and the logits behind them less their mean."""
    greedy = SamplingParams(
        temperature=0, max_tokens=count, ignore_eos=True, logprobs=-1, detokenize=False
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
    outputs = [each.outputs[0] for each in llm.generate(requests, greedy, use_tqdm=False)]
    scores = [[[step[i].logprob for i in range(len(step))] for step in o.logprobs] for o in outputs]
    return torch.tensor([each.token_ids for each in outputs]), centred(torch.tensor(scores))


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


def compare(llm, folder, prompts):
    """Whether the greedy tokens are those of `moefuse.load`, and the error of the logits."""
    tokens, logits = answers(llm, prompts)
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    theirs = model(torch.cat([prompts, tokens[:, :-1]], 1)).logits[:, -NEW_TOKENS:]
    return torch.equal(tokens, theirs.argmax(-1)), relative_error(logits, centred(theirs))


def error_from_the_quantizer(llm, source):
    """At the stored inputs, which lie away from the ties that rounding could turn."""
    ids, logits = expected(FIXTURES / source)
    return relative_error(answers(llm, ids, 1)[1][:, 0], centred(logits[:, -1]))


def methods(model):
    """The kinds of layer, by their last name, and the class of each one's method."""
    found = {}
    for name, module in model.named_modules():
        if (method := getattr(module, "quant_method", None)) is not None:
            routes = ", routing" * getattr(method, "is_monolithic", False)
            found.setdefault(name.rpartition(".")[2], set()).add(type(method).__name__ + routes)
    return found


def check_same_as_stock(llm, stock):
    tokens, logits = answers(llm, prompts())
    theirs = stock(torch.cat([prompts(), tokens[:, :-1]], 1)).logits[:, -NEW_TOKENS:]
    assert relative_error(logits, centred(theirs)) < 1e-4


def prompts():
    return torch.randint(3, 96, (2, 16), generator=torch.Generator().manual_seed(0))


def check_same_as_load(llm, folder):
    same_tokens, error = compare(llm, folder, prompts())
    assert same_tokens
    assert error < 1e-4


def check_close_to_load(llm, folder, floats):
    """In 16 bits: no further than twice what the type costs transformers on the `floats` model.

    By the median row, since rounding turns a few choices of experts.
    """

    def error(actual, expected):
        actual, expected = centred(actual.float()), centred(expected)
        return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()

    tokens, logits = answers(llm, prompts())
    ids = torch.cat([prompts(), tokens[:, :-1]], 1)
    dtype = llm.llm_engine.model_config.dtype
    rounded, exact, ours = (
        model(ids).logits[:, -NEW_TOKENS:].detach()
        for model in (
            AutoModelForImageTextToText.from_pretrained(floats, dtype=dtype),
            AutoModelForImageTextToText.from_pretrained(floats, dtype=torch.float32),
            moefuse.load(folder, device="cpu", activation_dtype="float"),
        )
    )
    assert error(logits, ours) < 2 * error(rounded, exact)


def quantized_model(parent, family, scheme, **changes):
    """A random model, as `moefuse quantize` writes it."""
    save_random_model(parent / "floats", family, **changes)
    return quantized(parent / "floats", parent / family, scheme)


def quantized(source, out, scheme):
    write_quantized(Checkpoint(source, None), out, Options(device="cpu", quantize=scheme), False)
    return out
