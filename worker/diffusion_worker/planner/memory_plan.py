"""The memory plan: what a worker will do with a model, and how much memory that takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from diffusion_api.reasons import Failure
from diffusion_worker.config import OffloadChoice, WorkerConfig
from diffusion_worker.offload.backends import BACKENDS
from diffusion_worker.offload.bundles import SLOTS, landing_bytes
from diffusion_worker.offload.placement import Placement
from diffusion_worker.planner.estimate import ComponentEstimate
from diffusion_worker.weights.composition import CONTROLNET
from diffusion_worker.weights.weight_plan import HostWeightPlan


class LoraEstimate(NamedTuple):
    """What the LoRAs take on one rank."""

    host_bytes: int  # All of them.
    device_bytes: int  # The largest stack that a request may have.


@dataclass(frozen=True)
class MemoryPlan:
    """The planner's result: each component's placement and size, how it loads, and the foreseen fallbacks."""

    config: WorkerConfig
    offload: OffloadChoice
    pipeline: str  # The name of its class.
    strategy: str
    components: tuple[ComponentEstimate, ...]
    weight_plans: Mapping[str, HostWeightPlan]  # The components that are not here use their library's loader.
    fallbacks: tuple[Failure, ...]
    loras: LoraEstimate

    @property
    def placements(self) -> list[Placement]:
        return [component.placement for component in self.components]

    @property
    def slots(self) -> int:
        """How many slots the ring has."""
        return max((component.slots for component in self.components), default=SLOTS)

    @property
    def ring_bytes(self) -> int:
        """The device memory of all backends' slots, and of the landing buffers."""
        sizes: dict[str, list[int]] = {mode: [] for mode in BACKENDS}
        for component in self.components:
            sizes[component.placement.mode] += [block.device_bytes for block in component.slot_blocks]
        shards = self.config.parallel.layout.weight_group_size
        slots = (backend.slot_bytes(sizes[mode], shards, self.slots) for mode, backend in BACKENDS.items())
        return sum(slots) + landing_bytes(self.compressed_sizes)

    @property
    def is_compressed(self) -> bool:
        return any(placement.compressed for placement in self.placements)

    @property
    def compressed_sizes(self) -> list[int]:
        """The plain size of each block that may come compressed."""
        blocks = (block for c in self.components if c.placement.compressed for block in c.blocks)
        return [block.device_bytes for block in blocks if block.compressed_bytes]

    @property
    def device_bytes(self) -> int:
        """The most weight bytes on one device at a time."""
        lasting = sum(component.memory.lasting_device_bytes for component in self.components)
        temporary = max(
            (c.memory.temporary_device_bytes + c.operand_bytes for c in self.components), default=0
        )
        loras = self.loras.device_bytes * self.config.serving.max_concurrent_requests
        return lasting + self.ring_bytes + temporary + loras

    @property
    def host_bytes(self) -> int:
        """The pod's host memory that cannot be reclaimed: pinned or converted weights, LoRAs and /dev/shm.

        It counts all weights as plain, which is the most that they can take.
        """
        return self.host_bytes_if(self.config.pinning.enabled)

    def host_bytes_less(self, saved: Mapping[str, int]) -> int:
        """`host_bytes`, if compression saves this much of each component on one rank."""
        held = (c.placement.name for c in self.components if self.config.pinning.enabled or not c.mapped)
        return self.host_bytes - sum(saved[name] for name in held) * self.config.parallel.tensor_parallel_size

    def host_bytes_if(self, pinned: bool) -> int:
        parallel = self.config.parallel
        held = sum(component.host_bytes for component in self.components if pinned or not component.mapped)
        # Each weight group has one copy.
        weights = held * parallel.tensor_parallel_size + self.evictable_host_bytes
        return weights + parallel.shared_bytes + self.loras.host_bytes * parallel.ranks

    @property
    def evictable_host_bytes(self) -> int:
        """What the pod holds so that resident blocks can be evicted.

        With a host-weight plan they are read from the checkpoint again, and cost nothing. Otherwise each rank
        keeps the copy that it loaded.
        """
        loaded = (
            c for c in self.components if c.placement.evictable and c.placement.name not in self.weight_plans
        )
        return self.config.parallel.ranks * sum(
            block.host_bytes for c in loaded for block in c.resident_blocks
        )

    @property
    def step_bytes(self) -> int:
        """What one call of the largest DiT, and of a ControlNet, copies to one rank's device."""
        dits = [c.bytes_per_call for c in self.components if c.placement.role == "dit"]
        others = (c for c in self.components if c.placement.role != "dit")
        controlnet = sum(c.bytes_per_call for c in others if c.placement.name == CONTROLNET)
        return max(dits, default=0) + controlnet

    def with_resident(self, count: int, names: Collection[str]) -> Self:
        """The plan with this many resident blocks in each of these components."""
        changed = (c.with_resident(count) if c.placement.name in names else c for c in self.components)
        return replace(self, components=tuple(changed))

    def with_schedule(self, resident: Mapping[str, frozenset[str]], slots: int) -> Self:
        """The plan with these resident blocks, by component, and this many slots in the ring."""
        changed = (
            replace(c, placement=replace(p, resident=resident.get(p.name, p.resident)), slots=slots)
            for c, p in zip(self.components, self.placements, strict=True)
        )
        return replace(self, components=tuple(changed))

    def with_compression(self, names: Collection[str], of_residents: Collection[str] = ()) -> Self:
        """The plan with these components compressed. Some of them keep their resident blocks so too."""
        changed = (
            replace(c, placement=replace(p, compressed=True, residents_compressed=p.name in of_residents))
            if p.name in names
            else c
            for c, p in zip(self.components, self.placements, strict=True)
        )
        return replace(self, components=tuple(changed))

    def without_weight_plans(self) -> Self:
        """The plan in which every component is loaded by its library's own loader."""
        return replace(
            self, weight_plans={}, components=tuple(replace(c, mapped=False) for c in self.components)
        )

    def report_fields(self) -> dict[str, Any]:
        return {
            "pipeline": self.pipeline,
            "backend": self.strategy,
            "ranks": self.config.parallel.ranks,
            "components": [component.report(self.config.pinning.enabled) for component in self.components],
            "ring_bytes": self.ring_bytes,
            "host_bytes": self.host_bytes,
            "evictable_host_bytes": self.evictable_host_bytes or (0 if self.config.chooses_offload else None),
        }
