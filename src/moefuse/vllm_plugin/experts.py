"""Our method for a layer's routed experts."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.models.utils import WeightsMapper

from moefuse.checkpoints import Weights
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.spellings import MIXTRAL, USUAL
from moefuse.formats import column_unit
from moefuse.layers import Experts
from moefuse.layers.banks import Projections
from moefuse.layers.sharding import ExpertsPart, WholeExperts, shard_experts
from moefuse.spec import Routing, Shard
from moefuse.vllm_plugin import forward, log, rules
from moefuse.vllm_plugin.received import PARTS, Received, Slot, cast, known_as
from moefuse.vllm_plugin.support import unsupported


def one_by_one(count: int) -> Any:
    """A mapper for a model whose loader knows only stacks, and drops a single expert's tensors.

    It sends them all to one slot for each part, each marked with its expert and projection.
    """
    names = {
        re.compile(rf"(\.experts\.\d+)\.{usual}\."): rf"\1.{name}."
        for usual, name in zip(USUAL, MIXTRAL, strict=True)
    }
    marks = {
        f".experts.{expert}.{name}.": (".experts.routed_experts.marked_", (expert, name))
        for expert in range(count)
        for name in MIXTRAL
    }
    return WeightsMapper(orig_to_new_regex=names, orig_to_new_stacked=marks)


class MoefuseExpertsMethod(forward.ExpertsForward, FusedMoEMethodBase):
    """Takes whole tensors from vLLM's loader, whose even cuts could fall inside a group."""

    def __init__(
        self, layer: Any, quantization: Quantization | None, device: torch.device, engine: Any
    ) -> None:
        super().__init__(layer.moe_config)
        if layer.apply_router_weight_on_input:
            raise unsupported("experts whose input is weighted, as in Llama 4")
        self._activation = rules.activation_of(layer)
        self._is_interleaved = layer.activation.value == "swigluoai"
        self._device, self._engine, self._name = device, engine, layer.layer_name
        self._received = Received(layer, quantization)
        self._routing: Routing | None = None
        self._places = list(range(self.moe.num_experts))  # each expert's on this rank, or -1
        if (expert_map := layer.expert_map_manager.expert_map) is not None:
            self._places = expert_map.tolist()
        self._given_width: int | None = None  # where the model's loader made the cut itself

    @property
    def is_monolithic(self) -> bool:
        return self._routing is not None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It describes weights to vLLM's own kernels."""

    def _padding(self, rows: int) -> Tensor | None:
        # Only on a CPU does vLLM trace into this layer, and there it pads no batch.
        if torch.compiler.is_compiling() or not is_forward_context_available():
            return None
        if rows > (self._engine.compilation_config.max_cudagraph_capture_size or 0):
            return None  # vLLM pads to fit a graph, and a mask costs a long prompt 8%
        if envs.VLLM_BATCH_INVARIANT:  # a mask would take another routing kernel for some batches
            return None
        context = get_forward_context()
        if not envs.VLLM_MOE_SKIP_PADDING or context.is_padding is None:
            return None
        return context.is_padding[:rows] if len(context.is_padding) >= rows else None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        for stem in ("w13", "w2", "marked"):
            for part in (*PARTS, "bias"):
                loader: Any = functools.partial(self._load, stem, part)
                loader.supports_moe_loading = True
                slot: Any = self._received.add_slot(f"{stem}_{part}", loader)
                slot.quant_method = "block"  # so vLLM turns a stack's scales with its weights

    def _load(
        self,
        stem: str,
        part: str,
        param: Slot,
        loaded_weight: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        if stem == "marked":
            expert_id, shard_id = vars(loaded_weight)["shard_id"]
        if expert_id is None and self._is_interleaved:  # gpt-oss gives this rank's part of a stack
            self._received.keep(f"{self._name}.{stem}", part, loaded_weight)
            if (stem, part) == ("w13", "weight"):
                self._given_width = loaded_weight.shape[1] // 2
            return True
        is_joined = self._is_interleaved and stem != "marked"
        if expert_id is None or is_joined or shard_id not in MIXTRAL:
            raise unsupported(f"the way in which this model loads {self._name}")
        if self._places[expert_id] < 0:
            return False
        self._received.keep(f"{self._name}.{expert_id}.{shard_id}", part, loaded_weight)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        prefix = known_as(self._name)
        numbered = re.compile(rf"(?<=^{re.escape(prefix)}\.)\d+")

        def as_local(name: str) -> str:
            return numbered.sub(lambda expert: str(self._places[int(expert[0])]), name)

        with self._received.reading(as_local) as weights:
            experts = self._pack(weights, prefix, layer.params_dtype)
            expert_map = None if layer.expert_map is None else layer.expert_map.to(self._device)
            part = ExpertsPart(experts, self.moe.num_experts, expert_map)
            self._routing = self._fused_routing(layer)
            forward.hold_experts(layer, part, self._routing, layer.e_score_correction_bias)

    def _pack(self, weights: Weights, prefix: str, dtype: torch.dtype) -> Experts | None:
        """This rank's experts, or its slice of each. None if that is nothing."""
        moe, device = self.moe, self._device
        width, shard = moe.intermediate_size, Shard(moe.tp_rank, moe.tp_size)
        if self._given_width is not None:
            width, shard = self._given_width, Shard()
        if not (width and moe.num_local_experts):
            list(weights.read_rest())
            return None
        traits = moe.is_act_and_mul, moe.has_bias, self._is_interleaved
        shape = ExpertsShape(moe.num_local_experts, moe.hidden_dim, width, *traits)
        stored = weights.experts(prefix, shape, device)
        stored.pass_over()
        unit = column_unit(stored.group_sizes(), width)

        def read(run: slice, cut: slice) -> Projections:
            gate, up, down = stored.read(run, cut)
            return gate if gate is None else cast(gate, dtype), cast(up, dtype), cast(down, dtype)

        whole = WholeExperts(read, shape.count, width, unit, stored.biases, stored.kinds)
        activations = self._received.activations(device)
        experts = shard_experts(whole, shard, device, self._activation, activations).experts
        return experts and experts._set_batch_invariant(envs.VLLM_BATCH_INVARIANT)

    def _fused_routing(self, layer: Any) -> Routing | None:
        engine = self._engine
        try:
            if engine.aux_output_config.enable_return_routed_experts:
                raise rules.OtherRule("it was asked to return its choices")
            runner = engine.compilation_config.static_forward_context[self._name]
            return rules.routing_of(layer, runner.router, self._device)
        except rules.OtherRule as reason:
            log().info_once("vLLM chooses the experts that moefuse runs: %s", str(reason))
            return None
