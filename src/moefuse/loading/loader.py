"""From a checkpoint to a transformers model with packed weights."""

import contextlib
import dataclasses
import gc
import json
import logging
import math
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moefuse import backends, layers, offload, progress
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.adapter import Update
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.sources.hub import Access
from moefuse.distributed import group, lockstep
from moefuse.formats import ActivationFormat
from moefuse.hf import configs, fast_paths, internals, planning, ranks
from moefuse.loading import keywords, placement
from moefuse.loading.builder import Builder, OffloadingBuilder, Source
from moefuse.loading.footprint import place_weights
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.loading.part_builder import PartBuilder
from moefuse.loading.random_weights import RandomWeights
from moefuse.loading.workers import build_each
from moefuse.models import invariance
from moefuse.models.families import UNLISTED, refusing_packed_weights
from moefuse.models.modules import LoraLinear, RoutedExperts
from moefuse.runtime import memory
from moefuse.runtime.requests import Limits
from moefuse.spec import Unsupported, check_count


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    activation_dtype: str | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    tensor_parallel_size: int = 1,
    expert_parallel: bool = False,
    batch_invariant: bool = False,
    gpu_memory: int | str | None = None,
    max_model_len: int | None = None,
    adapter: str | os.PathLike[str] | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    **refused: Any,
) -> PreTrainedModel:
    """A transformers causal language model whose experts and linear layers stay packed.

    `device` defaults to the GPU if there is one. `dtype`, the type of the values between layers,
    defaults to float32 on a CPU and to the checkpoint's 16-bit type on a GPU. `quantize` ("int4",
    "int8", or a scheme such as "int4-g128") quantizes an unquantized checkpoint as it loads.
    `activation_dtype` is "float", "int8" (the default on a CPU, for integer and FP4 weights) or, on
    a GPU, "fp8". Without it, an H100 or H200 uses the 8 bits that a checkpoint asks for, if faster.
    `batch_invariant` gives a token the same bits whatever else is in its batch, at some cost.

    If the weights do not fit the GPU, the routed experts stay in host memory, and the GPU caches
    some. `gpu_memory`, such as "16GB", is the most that the process takes of the GPU while the
    model lives. `max_model_len` is the longest prompt and answer, in tokens, for which the experts
    must leave room.

    With a `tensor_parallel_size` of N, each of the N processes that torchrun started holds a part:
    a slice of every expert or, with `expert_parallel`, some whole ones. All make the same calls.

    `adapter` is a PEFT LoRA's folder or hub id; one beside the weights is applied unasked.
    `revision`, `subfolder`, `token`, `cache_dir` and `local_files_only` are as in transformers.
    Its other keywords raise a `TypeError` that says what to pass.
    """
    keywords.refuse(refused)
    if max_model_len is not None:
        check_count("max_model_len", max_model_len)
    access = Access(token, cache_dir, local_files_only)
    options = Options(
        device=device,
        dtype=dtype,
        quantize=quantize,
        activation_dtype=activation_dtype,
        attn_implementation=attn_implementation,
        tensor_parallel_size=tensor_parallel_size,
        expert_parallel=expert_parallel,
        batch_invariant=batch_invariant,
        gpu_memory=gpu_memory,
        limits=Limits(max_model_len),
    )
    checkpoint = Checkpoint(
        folder_or_hub_id, revision, subfolder=subfolder, adapter=adapter, access=access
    )
    model = load_checkpoint(checkpoint, options)
    if not planning.has_native_step(model):
        invariance.warn_of_stock_layers(model)
    return model


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """A load also changes the thread count for a while, and counts on the memory that is free."""
    with internals.BUILDING:
        yield


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Its passes over all that torch and transformers imported took a tenth of a load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# Tensors made in inference mode could not enter a later call outside it.
@torch.inference_mode(False)
@torch.no_grad()
@progress.stage("Building the model")
@_one_at_a_time()
@_collector_paused()
@group.together()
def load_checkpoint(
    checkpoint: Checkpoint, options: Options, *, random_weights: bool = False
) -> PreTrainedModel:
    """With `random_weights`, only the config is read."""
    with contextlib.ExitStack() as limit:
        limit.enter_context(memory.limited(options.device, options.gpu_memory))
        model = _build(checkpoint, options, random_weights)
        weakref.finalize(model, limit.pop_all().close).atexit = False
    return model


def _build(checkpoint: Checkpoint, options: Options, random_weights: bool) -> PreTrainedModel:
    _check_quantization(checkpoint, options, random_weights)
    options = options if random_weights else options.following(checkpoint)
    outline = Outline(checkpoint)
    skeleton, family = outline.skeleton, outline.family
    dtype = options.dtype_for(outline.config.dtype)
    is_part = options.shard.ranks > 1
    if is_part:
        _agree_with_other_ranks(checkpoint, options, dtype, random_weights)
    if (placed := place_weights(checkpoint, outline, options, random_weights)) is not None:
        offload.check_backends(options.device)

    weights: Source
    if random_weights:
        weights = RandomWeights(skeleton, options, dtype)
    else:
        weights = checkpoint.open_weights(internals.renamer(skeleton), skeleton.state_dict())
    small, updates = outline.read_small_tensors(weights), outline.read_updates()
    _merge_into_small_tensors(small, updates)
    model = _model_without_large_modules(skeleton, checkpoint, small, dtype, options)
    part = PartBuilder(weights, options, dtype, updates, outline) if is_part else None
    builder = part or (Builder if placed is None else OffloadingBuilder)(
        weights, options, dtype, updates
    )
    _add_embedding_and_head(model, outline, weights, builder)
    _add_inner_modules(model, outline, builder, options.device)
    for name, stock in outline.host_tables.items():
        model.set_submodule(name, builder.host_table(name, stock))
    weights.check_all_read(outline.unused_patterns())
    if outline.blocks is not None:
        outline.blocks.fuse(model, small)
    _keep_parameter_count(model, skeleton)
    model.to(options.device).eval().requires_grad_(False)
    if options.batch_invariant:
        invariance.apply(model)
    if placed is not None:
        _add_expert_cache(model, placed, options)
    if part is not None:
        part.plan.fit(model)
        ranks.attach(model, options.shard)
        # Also the wait for the slowest rank, which might outlast a collective's timeout.
        known = () if random_weights else small.values()
        adapted = (half for update in updates.values() for half in update)
        lockstep.check_same(
            {
                "the checkpoint's weights": lockstep.fingerprint(known),
                "the adapter": lockstep.fingerprint(adapted),
            }
        )
    if family is None or family is UNLISTED:
        _check_runs(model)
    fast_paths.attach(model)
    if checkpoint.quantization is not None and not random_weights:
        _warn_of_unmet_requests(checkpoint.quantization, model, options)
    return model


@progress.stage("Filling the cache of experts")
def _add_expert_cache(model: Any, placed: placement.Placement, options: Options) -> None:
    """It gets less than was foreseen, if the other weights have taken more."""
    from moefuse.offload.warm_up import warm_up  # an install for a CPU has no Triton

    room = placed.expert_cache
    if options.device.type == "cuda":
        torch.cuda.empty_cache()
        room = min(room, placement.available_bytes(options) - placed.context - placed.spare)
    try:
        cache = offload.attach_cache(model, room)
    except Unsupported as reason:
        raise memory.NotEnoughMemory(
            f"the experts cannot stay in host memory, because {reason}; use --device cpu"
        ) from None
    cache.context_bytes, cache.spare_bytes = placed.context, placed.spare
    warm_up(cache, model.dtype)
    placed = dataclasses.replace(placed, experts=cache.host_bytes, expert_cache=cache.bytes)
    logging.getLogger("moefuse").warning("moefuse keeps %s", placed.describe())


def _packed_weights(model: PreTrainedModel) -> list[backends.Packed]:
    packed = [each._packed() for each in model.modules() if isinstance(each, layers.Linear)]
    experts = (each for each in model.modules() if isinstance(each, layers.Experts))
    banks = [bank for each in experts for bank in each._packed()]
    if cache := offload.cache_of(model):
        banks = [slots.bank for slots in cache.pools]
    return packed + [bank.down for bank in banks]


def _quantized_activations(packed: list[backends.Packed]) -> ActivationFormat | None:
    used = (each.layout.activations for each in packed)
    return next((each for each in used if each.is_quantized), None)


def describe_kernels(model: PreTrainedModel) -> str:
    """The backend, and the type of the activations that it multiplies."""
    packed, activations = _packed_weights(model), str(model.dtype).removeprefix("torch.")
    if used := _quantized_activations(packed):
        by_batch = used.optional and not packed[0].layout.batch_invariant
        activations = f"{activations} or {used.element}" if by_batch else used.element
    backend = backends.select(model.device).description if packed else "PyTorch (nothing is packed)"
    step = ""
    routed_apart = any(isinstance(each, RoutedExperts) for each in model.modules())
    if any(isinstance(each, LoraLinear) for each in model.modules()):
        step += ", a LoRA"
    if offload.cache_of(model):
        step += f", experts in host memory with {offload.host_backend().description}"
    if (shard := lockstep.shard_of(model)).ranks > 1:
        step += f", {shard.ranks} ranks by {'expert' if shard.by_expert else 'tensor'}"
    return f"{backend}, {activations} activations{step}" + ", the model's own router" * routed_apart


def _agree_with_other_ranks(
    checkpoint: Checkpoint, options: Options, dtype: torch.dtype, random_weights: bool
) -> None:
    lockstep.check_same(
        {
            "config.json": json.dumps(checkpoint.config),
            "device": options.device.type,
            "dtype": dtype,
            "quantize": options.quantize,
            "activation_dtype": options.activations and options.activations.element,
            "batch_invariant": options.batch_invariant,
            "expert_parallel": options.shard.by_expert,
            "the load format": random_weights,
        }
    )
    if random_weights:  # so that all draw the same routers
        lockstep.share_random_state(options.device)


def _merge_into_small_tensors(small: dict[str, Tensor], updates: dict[str, Update]) -> None:
    """Routers and gates are floats, and fused steps read their weights."""
    for name, (down, up) in updates.items():
        if (weight := small.get(f"{name}.weight")) is not None:
            small[f"{name}.weight"] = weight.float() + up @ down


def _keep_parameter_count(model: Any, skeleton: Any) -> None:
    """Packed weights are no parameters, so transformers would leave nearly all of them out."""
    counts = [skeleton.num_parameters(exclude_embeddings=each) for each in (False, True)]

    def num_parameters(only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return 0 if only_trainable else counts[exclude_embeddings]

    model.num_parameters = num_parameters


def _check_runs(model: Any) -> None:
    """A family that was never tried may reach for a weight that is now packed."""
    with refusing_packed_weights(model.config):
        model(torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False)


def _check_quantization(checkpoint: Checkpoint, options: Options, random_weights: bool) -> None:
    if checkpoint.quantization is None:
        return
    if random_weights:
        if options.quantize is None:
            raise ValueError(
                f"random weights do not follow the quantization_config of {checkpoint.name}; "
                "name a scheme to quantize to, such as int4-g128"
            )
        return
    options.refuse_quantizing_again(checkpoint)


def _warn_of_unmet_requests(
    quantization: Quantization, model: PreTrainedModel, options: Options
) -> None:
    """Activations that the caller has named are no surprise, whatever the checkpoint asks for."""
    named = options.activations and not options.activations.optional
    asked = None if named else quantization.activations
    used = _quantized_activations(_packed_weights(model))
    if quantization.quantizes_more or (asked and not (used and used.element == asked.element)):
        warnings.warn(
            "the checkpoint asks for quantized activations or a quantized key-value cache; not all "
            f"of that is done here: {describe_kernels(model)}, and a cache of floats",
            stacklevel=2,
        )


def _model_without_large_modules(
    skeleton: Any,
    checkpoint: Checkpoint,
    small: dict[str, Tensor],
    dtype: torch.dtype,
    options: Options,
) -> Any:
    config = configs.model_config(checkpoint).get_text_config()
    config.tie_word_embeddings = False  # a packed head has no `weight` for transformers to tie
    config.quantization_config = {
        "quant_method": internals.QUANT_METHOD,
        # As text, or transformers would take any "dtype" inside it for its own.
        "source": json.dumps(checkpoint.quantization_fields),
    }
    with internals.without_progress_bar(), refusing_packed_weights(config):
        model, report = type(skeleton).from_pretrained(
            None,
            config=config,
            state_dict=dict(small),
            dtype=dtype,
            generation_config=configs.generation_config(checkpoint),
            attn_implementation=options.attn_implementation,
            experts_implementation="eager",  # or `generate` would try to switch it on a GPU
            use_kernels=False,
            output_loading_info=True,
        )
    if misplaced := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise CheckpointError(f"transformers could not load {min(misplaced)} into the model")
    internals.mend(model, dtype)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    return model


def _add_embedding_and_head(
    model: Any, outline: Outline, weights: Source, builder: Builder
) -> None:
    embedding, head = outline.embedding, outline.head
    if embedding in outline.large:
        source = outline.embedding_source(weights)
        model.set_submodule(embedding, builder.embedding(source, outline.large[embedding]))
    table = model.get_submodule(embedding).weight if outline.head_is_table(weights) else None
    model.set_submodule(head, builder.head(head, outline.skeleton.get_output_embeddings(), table))


def _add_inner_modules(
    model: Any, outline: Outline, builder: Builder, device: torch.device
) -> None:
    inner, blocks = outline.inner, outline.blocks

    def build(name: str) -> nn.Module:
        if blocks is not None and internals.is_experts(inner[name]):
            return builder.experts(name, inner[name], blocks.activations[name])
        return builder.linear(name, inner[name])

    shapes = {name: [each.shape for each in stock.parameters()] for name, stock in inner.items()}
    sizes = {name: sum(map(math.prod, shapes[name])) for name in inner}
    largest = max((math.prod(shape[-2:]) for name in inner for shape in shapes[name]), default=1)
    by_device: dict[torch.device, list[str]] = {}
    for name, stock in inner.items():
        place = builder.experts_device if internals.is_experts(stock) else device
        by_device.setdefault(place, []).append(name)
    done, total = 0, sum(sizes.values())
    with progress.stage("Loading weights") as stage:
        for place, names in by_device.items():
            with contextlib.closing(build_each(build, names, largest, place)) as modules:
                for name, module in zip(names, modules, strict=True):
                    model.set_submodule(name, module)
                    done += sizes[name]
                    stage.extent = f"{done / total:.0%}"
