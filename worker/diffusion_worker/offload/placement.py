"""Decides where each component's weights live. It reads skeletons, so it needs no weights and no device."""

from dataclasses import dataclass
from typing import Literal

from diffusion_api.policy import Policy, resolve
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import ComponentOverride, Role, WorkerSpec
from diffusion_worker.offload import topology
from diffusion_worker.weights.survey import Component, Survey

# The order in which a pipeline is likely to run its components.
_RUN_ORDER: tuple[Role, ...] = ("text_encoder", "image_encoder", "other", "dit", "vae")


@dataclass(frozen=True)
class Placement:
    """device: it stays there. streamed: its blocks pass through the ring. turns: it visits whole."""

    name: str
    role: Role
    mode: Literal["device", "streamed", "turns"] = "device"
    blocks: tuple[str, ...] = ()
    resident: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Arrangement:
    backend: str
    placements: tuple[Placement, ...]
    fallbacks: tuple[Failure, ...] = ()


def spread(count: int, among: int) -> list[int]:
    """Evenly spaced positions. Next to each other, resident blocks would leave the link idle."""
    count = min(count, among)
    return [(2 * n + 1) * among // (2 * count) for n in range(count)]


def arrange(survey: Survey, spec: WorkerSpec, can_offload: bool) -> Arrangement:
    policy = resolve(spec)
    components = sorted(survey.components, key=lambda component: _RUN_ORDER.index(component.role))
    overrides = spec.model.components
    placements = [_place(c, overrides.get(c.name, ComponentOverride()), policy) for c in components]
    on_device = tuple(Placement(c.name, c.role) for c in components)
    if not can_offload and (policy.components or any(p.mode != "device" for p in placements)):
        message = f"The {spec.accelerator.type} platform has no separate device memory to offload from."
        return Arrangement("none", on_device, (Failure(Reason.OFFLOAD_UNSUPPORTED, message),))

    fallbacks = []
    roles = {component.role for component in components}
    # A pipeline may well have no text encoder. That matters only if nothing else was selected.
    if absent := [r for r in policy.components if r not in roles and r == policy.components[0]]:
        names = ", ".join(component.name for component in components)
        fallbacks.append(Failure(Reason.NOT_STREAMABLE, f"None of {names} has the role {absent[0]}."))
    for index, placement in enumerate(placements):
        if placement.mode == "streamed" and not placement.blocks:
            message = f"{placement.name} ({type(components[index].skeleton).__name__}) has no list of blocks."
            fallbacks.append(Failure(Reason.NOT_STREAMABLE, message, placement.name))
            placements[index] = on_device[index]
    if fallbacks and spec.offload:
        raise fallbacks[0]
    enabled = any(p.mode != "device" and p.role in policy.components for p in placements)
    return Arrangement(policy.strategy if enabled else "none", tuple(placements), tuple(fallbacks))


def _place(component: Component, override: ComponentOverride, policy: Policy) -> Placement:
    name, role, model = component.name, component.role, component.skeleton
    named = topology.named_blocks(model, override.blocks, name) if override.blocks else None
    selected = role in policy.components
    if override.on_demand or (selected and policy.strategy == "model_level"):
        return Placement(name, role, "turns", tuple(named or topology.find_blocks(model)))
    if not selected:
        return Placement(name, role)
    blocks = tuple(named or topology.find_blocks(model))
    resident = spread(policy.resident_layers if role == "dit" else 0, len(blocks))
    return Placement(name, role, "streamed", blocks, frozenset(blocks[index] for index in resident))
