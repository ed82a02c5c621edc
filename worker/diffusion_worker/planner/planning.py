"""The planner.

The worker, the preflight and `diffusionctl plan` all call `make_plan`, so they always agree.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import Finding
from diffusion_worker.acceleration import attention, context_parallel, step_cache, tensor_parallel
from diffusion_worker.compat import transformers_compat
from diffusion_worker.config import OffloadChoice, WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.lora.survey import survey
from diffusion_worker.offload.backends import BACKENDS
from diffusion_worker.offload.placement import Placement
from diffusion_worker.pipelines import vae_tiling
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.planner import compression, residency
from diffusion_worker.planner.estimate import ComponentEstimate
from diffusion_worker.planner.memory_plan import LoraEstimate, MemoryPlan
from diffusion_worker.planner.strategy import place_components
from diffusion_worker.platforms.base import Platform
from diffusion_worker.weights.component import Component
from diffusion_worker.weights.quantized import fp8_products, quantization


def make_plan(
    info: PipelineInfo, config: WorkerConfig, choice: OffloadChoice, platform: Platform | type[Platform]
) -> MemoryPlan:
    """Raises a Failure if the worker could not start. It reads only what the platform's class declares."""
    attention.check_backend(config.attention_backend, platform)
    attention.check_models(config.attention_backend, info.dits)
    context_parallel.check_models(config.parallel.context_parallel_size, info.dits)
    info.adapter.check_servable()
    info.adapter.check_warm_up_params(config.serving.warmup.params)
    for component in info.components:
        _check_loadable(component)
        if config.quantization == "fp8-dynamic" and component.role == "dit":
            fp8_products.check_plan(component.name, component.dtype, platform)

    placed, components = (
        place_components(info, config, choice, platform.can_offload),
        {c.name: c for c in info.components},
    )
    estimates, weight_plans, fallbacks = [], {}, list(placed.fallbacks)
    for placement in placed.placements:
        component = components[placement.name]
        offloaded = BACKENDS[placement.mode].keeps_weights_on_host(placement)
        rewrite = next(_weight_rewrites(component, config), None)
        why_not_mapped = rewrite or component.why_not_mapped
        if offloaded and why_not_mapped and placement.requested:
            fallbacks.append(why_not_mapped)
        # A component that can never leave the device uses its plan only if it needs a cast, to avoid a second
        # copy.
        may_move = offloaded or placement.evictable or config.shares_device
        if component.weight_plan is not None and not rewrite and (may_move or why_not_mapped):
            weight_plans[component.name] = component.weight_plan
        model = _rewritten(component, placement, config) if rewrite else component.meta_model
        mapped, shards = may_move and not why_not_mapped, config.parallel.layout.weight_group_size
        estimates.append(ComponentEstimate.of(model, placement, component.dtype, mapped, shards))

    fallbacks += _host_store_fallbacks(config, placed.placements)
    fallbacks += step_cache.unsupported_reasons(config.cache, info.dits)
    fallbacks += info.adapter.prompt_cache_fallbacks(config.cache)
    meta_models = (component.meta_model for component in info.components)
    fallbacks += vae_tiling.unsupported_reasons(config.model.vae_tiling, meta_models, info.adapter.name)
    surveyed = survey(info)
    fallbacks += surveyed.fallbacks
    loras = LoraEstimate(surveyed.host_bytes(config), surveyed.device_bytes(surveyed.largest_stack(config)))
    plan = MemoryPlan(
        config,
        choice,
        info.adapter.name,
        placed.strategy,
        tuple(estimates),
        weight_plans,
        tuple(fallbacks),
        loras,
    )
    plan = replace(plan, fallbacks=(*plan.fallbacks, *compression.fallbacks(plan, platform)))
    return residency.place_by_size(plan)


def allow_fallbacks(fallbacks: Sequence[Failure], config: WorkerConfig) -> list[Finding]:
    """The fallbacks as a report lists them. Under `fallbackPolicy: Fail`, it raises the first instead."""
    if fallbacks and not config.allows_fallbacks:
        first = fallbacks[0]
        raise Failure(first.reason, f"{first.message} fallbackPolicy is Fail.", first.component)
    return [Finding.of(fallback) for fallback in fallbacks]


def _check_loadable(component: Component) -> None:
    """Raises the reason for having no host-weight plan, if the library's loader would fail on it too."""
    if not (failure := component.why_not_mapped):
        return
    # A class of transformers may name tensors that it can do without, and only its own loader knows them all.
    may_lack = transformers_compat.may_lack_tensors(component.meta_model)
    if failure.reason is Reason.SHAPE_MISMATCH or (failure.reason is Reason.MISSING_BINDING and not may_lack):
        raise failure


def _weight_rewrites(component: Component, config: WorkerConfig) -> Iterator[Failure]:
    """The settings that change a DiT's weights after loading, so that the checkpoint cannot back them."""
    name, parallel = component.name, config.parallel
    if component.role != "dit":
        return
    if parallel.tensor_parallel_size > 1:
        yield Failure(
            Reason.TENSOR_PARALLEL, f"{name} is split over {parallel.tensor_parallel_size} ranks.", name
        )
    if parallel.use_hsdp:
        message = f"{name} is loaded for FSDP2, with {parallel.layout.weight_group_size} shards."
        yield Failure(Reason.HSDP, message, name)
    if config.quantization != "none":
        yield Failure(Reason.ONLINE_QUANTIZATION, f"{name} is quantised to {config.quantization}.", name)


def _rewritten(component: Component, placement: Placement, config: WorkerConfig) -> nn.Module:
    """A copy of the meta model, split and quantised as the real one will be."""
    if component.pre_quantized:
        message = (
            f"{component.name} is pre-quantised. It cannot be split, sharded or quantised again. Remove "
            "quantization, parallel.useHsdp and parallel.tensorParallelSize, or use plain weights."
        )
        raise Failure(Reason.CUSTOM_WEIGHT_LOADER, message, component.name)
    if component.quantized_as:
        message = (
            f"{component.checkpoint.source.name} is quantised as {component.quantized_as}, so it cannot "
            "be split, sharded or quantised again. Remove quantization, useHsdp and tensorParallelSize, or "
            "use a file with plain weights."
        )
        raise Failure(Reason.CUSTOM_WEIGHT_LOADER, message, component.name)
    model, first_rank = copy.deepcopy(component.meta_model), ParallelState(config.parallel.layout)
    tensor_parallel.shard(component.name, model, first_rank)
    quantization.quantize(model, placement.blocks, config.quantization)
    return model


def _host_store_fallbacks(config: WorkerConfig, placements: Sequence[Placement]) -> list[Failure]:
    offloaded = [p for p in placements if BACKENDS[p.mode].keeps_weights_on_host(p)]
    if not config.store_policy or not offloaded:
        return []
    if config.host_store:
        failures = [
            Failure(Reason.HOST_STORE_UNAVAILABLE, f"FSDP2 holds the shards of {p.name} itself.", p.name)
            for p in offloaded
            if not BACKENDS[p.mode].packs_weights
        ]
    else:
        message = (
            f"hostWeightRuntimeMode is {config.store_policy.lower()}, and hostStore.claimName is not set."
        )
        failures = [Failure(Reason.HOST_STORE_UNAVAILABLE, message)]
    if failures and config.store_policy == "Required":
        raise failures[0]
    return failures
