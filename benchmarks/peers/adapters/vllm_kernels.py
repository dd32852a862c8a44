"""vLLM's kernels, taken from the fetched folder. The `vllm` package itself is never imported."""

import __future__

import ast
import functools
import json
import math
import typing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses import FakeTensor

from benchmarks.peers.cases import GROUP_SIZE
from moefuse import Routing
from moefuse.spec import LayerShape

# Importing these files whole would import most of vLLM, so only these functions are defined.
_FUNCTIONS = {
    "fused_moe/moe_align_block_size.py": {"moe_align_block_size"},
    "fused_moe/moe_fused_mul_sum.py": {
        "_heuristic_config",
        "moe_fused_mul_sum",
        "moe_fused_mul_sum_kernel",
    },
    "fused_moe/fused_moe.py": {
        "fused_moe_kernel",
        "get_default_config",
        "invoke_fused_moe_triton_kernel",
        "write_zeros_to_output",
    },
    "fused_moe/utils.py": {"_count_expert_num_tokens", "count_expert_num_tokens", "enable_swap_ab"},
    "fused_moe/deep_gemm_utils.py": {
        "_fwd_kernel_ep_gather",
        "_fwd_kernel_ep_scatter_1",
        "_fwd_kernel_ep_scatter_2",
        "apply_expert_map",
        "compute_aligned_M_and_alignment",
        "deepgemm_moe_permute",
        "ep_gather",
        "ep_scatter",
    },
    "quantization/utils/fp8_utils.py": {
        "_silu_mul_per_token_group_quant_fp8_colmajor",
        "silu_mul_per_token_group_quant_fp8_colmajor",
    },
    "quantization/utils/marlin_utils.py": {"get_scale_perms"},
    "quantization/utils/marlin_utils_test.py": {"get_weight_perm"},
}
DEEP_GEMM_ROWS = 128  # to which it pads each expert's
_SIGMOID = 1  # as `grouped_topk` numbers its scoring functions


def _surroundings(operators: Any) -> dict[str, Any]:
    """The global names that those functions read, as a default install on CUDA sets them."""
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_fp8_fnuz=lambda: False,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_device_capability=lambda wanted: (
            torch.cuda.get_device_capability() == divmod(wanted, 10)
        ),
        get_device_capability=torch.cuda.get_device_capability,
    )
    modules = {"functools": functools, "np": numpy, "tl": tl, "torch": torch, "triton": triton}
    return modules | {
        "__name__": __name__,  # Triton wants its kernels to belong to a module
        "Any": Any,
        "math": math,
        "round_up": lambda value, step: -(-value // step) * step,
        "get_mk_alignment_for_contiguous_layout": lambda: [DEEP_GEMM_ROWS, GROUP_SIZE],
        "overload": typing.overload,
        "FakeTensor": FakeTensor,
        "ops": operators,
        "current_platform": platform,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
    }


def _define(path: Path, names: set[str], scope: dict[str, Any]) -> None:
    statements = ast.parse(path.read_text(encoding="utf-8")).body
    kept = [each for each in statements if isinstance(each, ast.FunctionDef) and each.name in names]
    # Compiled under the real path, where Triton will look for a kernel's source. The annotations
    # name types that are absent here, so they stay unevaluated.
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module(kept, type_ignores=[]), str(path), "exec", flags), scope)


class VllmKernels:
    """`operators` are the compiled kernels, and `functions` the Python ones, by vLLM's names."""

    def __init__(self, wheels: Path) -> None:
        (library,) = (wheels / "vllm").glob("_moe_C*.so")
        torch.ops.load_library(str(library))
        self.operators = torch.ops._moe_C
        self._layers = wheels / "vllm/model_executor/layers"
        scope = _surroundings(self.operators)
        for file, names in _FUNCTIONS.items():
            _define(self._layers / file, names, scope)
        self.functions = SimpleNamespace(
            **{name: scope[name] for names in _FUNCTIONS.values() for name in names}
        )

    def route(self, logits: Tensor, rule: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Weights and ids [T, K], by DeepSeek-V3's rule if there are groups, or else softmax."""
        if rule.groups > 1:
            choice = rule.groups, rule.top_groups, rule.top_k
            return self.operators.grouped_topk(
                logits, *choice, rule.renormalize, rule.routed_scale, bias, _SIGMOID
            )
        size = len(logits), rule.top_k
        weights = logits.new_empty(size)
        ids = logits.new_empty(size, dtype=torch.int32)
        source_rows = torch.empty_like(ids)
        self.operators.topk_softmax(weights, ids, source_rows, logits, rule.renormalize, None, None)
        return weights, ids

    def align(self, ids: Tensor, block: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """The slots in blocks of one expert, each block's expert, and the padded slot count."""
        return self.functions.moe_align_block_size(ids, block, experts, ignore_invalid_experts=True)

    def sum_slots(self, slots: Tensor, x: Tensor) -> Tensor:
        """From weighted rows [T K, H] to a tensor like x."""
        y = torch.empty_like(x)
        self.operators.moe_sum(slots.view(len(x), -1, x.shape[1]), y)
        return y

    def triton_tiles(
        self, shape: LayerShape, tokens: int, dtype: str | None, block: list[int] | None
    ) -> dict[str, int]:
        """The tuned tiles nearest in tokens, or the defaults for a shape that vLLM never tuned.

        Most of its tables for our shapes are for the H200 alone. The H100 has the same
        multiprocessors, so it gets those too.
        """
        kind = f",dtype={dtype}" * bool(dtype) + f",block_shape={block}".replace(" ", "") * bool(
            block
        )
        cards = torch.cuda.get_device_name().replace(" ", "_"), "NVIDIA_H200"
        names = (
            f"E={shape.experts},N={shape.width},device_name={card}{kind}.json" for card in cards
        )
        paths = (self._layers / "fused_moe/configs" / name for name in names)
        if (path := next(filter(Path.exists, paths), None)) is None:
            sizes = shape.experts, shape.width, shape.hidden, shape.routing.top_k
            return self.functions.get_default_config(tokens, *sizes, dtype, block)
        table = json.loads(path.read_text())
        return table[min(filter(str.isdigit, table), key=lambda key: abs(int(key) - tokens))]
