"""Turns an offload choice into a placement for each component. This is where an offload backend is chosen.

It reads only meta models, so it needs no weights and no device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import ComponentOverride, Role
from diffusion_worker.config import OffloadChoice, WorkerConfig
from diffusion_worker.offload.backends import BACKENDS
from diffusion_worker.offload.backends.allgather import AllGatherBackend
from diffusion_worker.offload.backends.base import NoOffloadBackend
from diffusion_worker.offload.backends.fsdp import FsdpBackend
from diffusion_worker.offload.backends.layerwise import LayerwiseBackend
from diffusion_worker.offload.backends.model_level import ModelLevelBackend
from diffusion_worker.offload.block_discovery import find_blocks, named_blocks
from diffusion_worker.offload.placement import Placement
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.weights.component import Component
from diffusion_worker.weights.composition import CONTROLNET
from diffusion_worker.weights.host.flat_buffer import can_pack

# The order in which a pipeline is likely to run its components.
_RUN_ORDER: tuple[Role, ...] = ("text_encoder", "image_encoder", "other", "dit", "vae")
LARGE_VAE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class PlacementPlan:
    """The placements of all components, in the order in which they are likely to run."""

    strategy: str  # The one that is really in effect. The report shows it as `backend`.
    placements: tuple[Placement, ...]
    fallbacks: tuple[Failure, ...] = ()


def place_components(
    info: PipelineInfo, config: WorkerConfig, choice: OffloadChoice, can_offload: bool
) -> PlacementPlan:
    components = sorted(info.components, key=lambda component: _RUN_ORDER.index(component.role))
    overrides = config.model.components
    placements = [_as_asked(c, overrides.get(c.name, ComponentOverride()), choice) for c in components]

    if not can_offload and (choice.components or any(map(_moves, placements))):
        message = f"The {config.accelerator.type} platform has no separate device memory to offload from."
        on_device = tuple(
            _over_weight_group(_on_device(placement), config, choice) for placement in placements
        )
        return PlacementPlan("none", on_device, (Failure(Reason.OFFLOAD_UNSUPPORTED, message),))

    fallbacks = _missing_role(components, choice)
    for index, (component, placement) in enumerate(zip(components, placements, strict=True)):
        if _moves_by_block(placement) and not placement.blocks:
            message = f"{placement.name} ({type(component.meta_model).__name__}) has no list of blocks."
            fallbacks.append(Failure(Reason.NOT_STREAMABLE, message, placement.name))
            placements[index] = _on_device(placement)
    if fallbacks and choice.strict:
        raise fallbacks[0]

    if any(p.role == "dit" and _moves_by_block(p) for p in placements):
        placements = [_with_controlnet(c, p, config) for c, p in zip(components, placements, strict=True)]
    if choice.streams_vaes:
        placements = [_with_vae(c, p, config) for c, p in zip(components, placements, strict=True)]
    if choice.moves_encoders and any(c.role == "dit" for c in components):
        placements = [_with_encoder(c, p) for c, p in zip(components, placements, strict=True)]
    in_effect = any(_moves(placement) and placement.role in choice.components for placement in placements)
    placements = [_over_weight_group(placement, config, choice) for placement in placements]
    if can_offload:
        placements = [_evictable(c, p, config, choice) for c, p in zip(components, placements, strict=True)]
    return PlacementPlan(choice.strategy if in_effect else "none", tuple(placements), tuple(fallbacks))


def _as_asked(component: Component, override: ComponentOverride, choice: OffloadChoice) -> Placement:
    """The placement that the spec asks for, as if there were one rank group."""
    name, role, model = component.name, component.role, component.meta_model
    named = named_blocks(model, override.blocks, name) if override.blocks else None
    selected = role in choice.components
    if override.on_demand or (selected and choice.strategy == "model_level"):
        return Placement(name, role, ModelLevelBackend.mode, tuple(named or find_blocks(model)))
    if not selected and role != "dit":
        return Placement(name, role)
    mode = LayerwiseBackend.mode if selected else NoOffloadBackend.mode
    placement = Placement(name, role, mode, tuple(named or find_blocks(model)))
    return placement.with_resident((choice.resident_layers or 0) if selected and role == "dit" else 0)


def _missing_role(components: Sequence[Component], choice: OffloadChoice) -> list[Failure]:
    """A pipeline may well have no text encoder. That matters only if nothing else was selected."""
    if not choice.components or any(component.role == choice.components[0] for component in components):
        return []
    names = ", ".join(component.name for component in components)
    return [Failure(Reason.NOT_STREAMABLE, f"None of {names} has the role {choice.components[0]}.")]


def _with_controlnet(component: Component, placement: Placement, config: WorkerConfig) -> Placement:
    """A ControlNet runs at every step, as the DiT does, so it streams when the DiT streams."""
    override = config.model.components.get(component.name, ComponentOverride())
    if component.name != CONTROLNET or override.role or _moves(placement):
        return placement
    return _streamed_unasked(component, placement, config)


def is_large_vae(component: Component) -> bool:
    """Whether it is a VAE that is worth streaming, although each of its tiles then copies it again."""
    weights = component.meta_model.parameters()
    return component.role == "vae" and sum(weight.nbytes for weight in weights) >= LARGE_VAE_BYTES


def _with_vae(component: Component, placement: Placement, config: WorkerConfig) -> Placement:
    streams = is_large_vae(component) and not _moves(placement)
    return _streamed_unasked(component, placement, config) if streams else placement


def _streamed_unasked(component: Component, placement: Placement, config: WorkerConfig) -> Placement:
    override = config.model.components.get(component.name, ComponentOverride())
    # The spec does not mention a component that came with the model, so its fallback must not stop a start.
    if not config.allows_fallbacks and component.why_not_mapped and not override.uri:
        return placement
    model = component.meta_model
    blocks = named_blocks(model, override.blocks, component.name) if override.blocks else find_blocks(model)
    return replace(placement, mode=LayerwiseBackend.mode, blocks=tuple(blocks)) if blocks else placement


def _with_encoder(component: Component, placement: Placement) -> Placement:
    """As in vLLM-Omni, enableCpuOffload lets the encoders take turns with the DiT."""
    is_encoder = component.role in ("text_encoder", "image_encoder")
    # A pre-quantised encoder stays, because its quantiser's tensor classes may be impossible to move.
    if not is_encoder or _moves(placement) or component.pre_quantized:
        return placement
    blocks = tuple(find_blocks(component.meta_model))
    return replace(placement, mode=ModelLevelBackend.mode, blocks=blocks, requested=False)


def _over_weight_group(placement: Placement, config: WorkerConfig, choice: OffloadChoice) -> Placement:
    """The placement with HSDP or AllGather, if the spec asks for either."""
    streams = _moves_by_block(placement)
    if config.parallel.sharded and placement.role == "dit":
        if placement.mode == ModelLevelBackend.mode or not placement.blocks:
            why = "is onDemand" if placement.blocks else "has no list of blocks"
            message = f"useHsdp cannot shard {placement.name}, which {why}."
            raise Failure(Reason.PARALLELISM_UNSUPPORTED, message, placement.name)
        resident = placement.resident if streams else frozenset(placement.blocks)
        return replace(placement, mode=FsdpBackend.mode, resident=resident)
    if streams and placement.role in choice.allgather and config.parallel.layout.weight_group_size > 1:
        return replace(placement, mode=AllGatherBackend.mode)
    return placement


def _evictable(
    component: Component, placement: Placement, config: WorkerConfig, choice: OffloadChoice
) -> Placement:
    """The placement with resident blocks that a large request can evict, where that is allowed and works."""
    if _lends_under_budget(component, placement, config, choice):
        return replace(placement, evictable=True)
    if placement.role not in choice.evictable or placement.mode not in (
        NoOffloadBackend.mode,
        LayerwiseBackend.mode,
    ):
        return placement
    if _moves(placement):
        return replace(placement, evictable=True)
    model, named = (
        component.meta_model,
        config.model.components.get(component.name, ComponentOverride()).blocks,
    )
    blocks = tuple(named_blocks(model, named, component.name) if named else find_blocks(model))
    # The tensor classes of a quantiser that has no host-weight plan may be impossible to move.
    if (
        not blocks
        or (component.pre_quantized and not component.weight_plan)
        or not all(map(can_pack, model.parameters()))
    ):
        return placement
    resident = frozenset(blocks)
    return replace(
        placement,
        mode=LayerwiseBackend.mode,
        blocks=blocks,
        resident=resident,
        requested=False,
        evictable=True,
    )


def _lends_under_budget(
    component: Component, placement: Placement, config: WorkerConfig, choice: OffloadChoice
) -> bool:
    """Whether the blocks that fill a budget make way for LoRAs and limits that arrive after the start.

    Without a host-weight plan that takes a copy in host memory, which only a folder of LoRAs is worth.
    """
    fills_budget = config.memory_budget is not None and choice.resident_layers is None
    if config.chooses_offload or not fills_budget or placement.role != "dit":
        return False
    is_rewritten = config.quantization != "none" or config.parallel.tensor_parallel_size > 1
    is_free = component.weight_plan is not None and not is_rewritten
    return placement.mode == LayerwiseBackend.mode and (is_free or config.model.lora_folder is not None)


def _moves(placement: Placement) -> bool:
    return placement.mode != NoOffloadBackend.mode


def _moves_by_block(placement: Placement) -> bool:
    return BACKENDS[placement.mode].granularity == "block"


def _on_device(placement: Placement) -> Placement:
    return Placement(placement.name, placement.role, blocks=placement.blocks)
