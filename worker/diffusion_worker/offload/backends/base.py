"""The interface of an offload backend, and the values that it takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn

from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.hooks import HookOrder, Wrapper, wrap_model
from diffusion_worker.offload.block_sources import BlockSource
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.offload.casts import TemporaryCasts
from diffusion_worker.offload.copier import H2DCopier
from diffusion_worker.offload.model_weights import ModelWeights
from diffusion_worker.offload.param_group import Weight, flat_bytes
from diffusion_worker.offload.partition import Granularity
from diffusion_worker.offload.placement import Placement
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.platforms.base import Platform, Stream
from diffusion_worker.weights.host.pinning import Pinner

# A pipeline calls a VAE's encode and decode, and never its forward.
_ENTRY_METHODS = ("forward", "encode", "decode")


@dataclass(frozen=True)
class BlockSize:
    """The size of a block, or of one part of a component that moves whole."""

    path: str
    weight_bytes: int
    host_bytes: int  # As the backend lays it out, for a whole weight group.
    device_bytes: int
    compressed_bytes: int | None = None  # What it is expected to compress to, if it shrinks.


@dataclass(frozen=True)
class ComponentSizes:
    """What a backend is told of a component in order to estimate its memory."""

    fixed_bytes: int  # The weights outside its blocks.
    resident: Sequence[BlockSize]
    offloaded: Sequence[BlockSize]
    shards: int  # The ranks of a weight group.
    slots: int  # Of the ring.


@dataclass(frozen=True)
class MemoryEstimate:
    """What one component will take on one rank.

    The backend's slots are not in it, since components share them.
    """

    lasting_device_bytes: int  # Allocated from start to end.
    temporary_device_bytes: int = 0  # Allocated only while this component runs.
    resident_bytes: int = 0  # Weights of resident blocks.
    peak_loaded_bytes: int = 0  # The most weights of its other blocks that are on the device at one time.
    pinnable_bytes: int = 0
    bytes_per_call: int = 0  # Copied from the host each time that the component runs.


@dataclass
class BackendContext:
    """What the manager gives its backends to work with."""

    lanes: Sequence[Mapping[str, nn.Module]]  # Each lane's models. Only rank-local backends have several.
    placements: Sequence[Placement]
    pool: DevicePool
    parallel_state: ParallelState
    weights: ModelWeights
    pinner: Pinner
    casts: Sequence[TemporaryCasts]  # Each lane's.
    undo: ExitStack  # A backend registers its clean-up here.
    copiers: list[H2DCopier] = field(default_factory=list)

    @property
    def platform(self) -> Platform:
        return self.pool.platform

    def open_copier(self, sources: Sequence[BlockSource], consumer: Stream) -> H2DCopier:
        """A copier beside the pool's, for a backend in which another stream than compute uses the copies."""
        self.copiers.append(copier := H2DCopier(self.platform, self.undo, consumer))
        with self.pool.watchdog():
            copier.prepare(sources)
        return copier

    def wrap_forward(self, module: nn.Module, wrapper: Wrapper) -> None:
        wrap_model(module, "forward", HookOrder.OFFLOAD, wrapper, self.undo)

    def wrap_entry_methods(self, name: str, wrapper: Wrapper) -> None:
        """Wrap each method through which a pipeline runs this component."""
        for model in (models[name] for models in self.lanes):
            for method in (method for method in _ENTRY_METHODS if hasattr(model, method)):
                wrap_model(model, method, HookOrder.OFFLOAD, wrapper, self.undo)


class OffloadBackend(ABC):
    """One way to get weights onto the device. One instance serves all components that have its `mode`.

    The class methods need no device: the planner calls them to foresee memory. The manager then makes an
    instance, calls `attach` once, and calls `finish` after each request.

    While its blocks run, a backend has these duties. `layerwise.py` and `ring.py` show them all.

    - Point the model at the weights with `ParamGroup.loaded_at`, and put `ParamGroup.unloaded` back after.
    - Serve weights that are used outside their block, through `ParamGroup.on_fault`.
    - Pass outputs through `clone_if_aliased`, if it reuses device memory.
    - Keep `ParamGroup.stats` true: call `record_load`, and lower `loaded` when weights leave.
    """

    mode: ClassVar[str]
    granularity: ClassVar[Granularity] = "block"
    packs_weights: ClassVar[bool] = True  # Its weights are in flat buffers, which the host store can hold.
    allows_resident_blocks: ClassVar[bool] = False
    allows_compression: ClassVar[bool] = False  # It copies whole blocks, with the pool's copier.

    @classmethod
    def keeps_weights_on_host(cls, placement: Placement) -> bool:
        return not placement.stays

    @classmethod
    def host_bytes(cls, weights: Sequence[Weight], shards: int) -> int:
        """The host memory that one block takes, for a whole weight group."""
        return flat_bytes(weights)

    @classmethod
    def slot_bytes(cls, sizes: Sequence[int], shards: int, slots: int) -> int:
        """The device memory of this backend's slots, given the size of every block that it offloads."""
        return 0

    @classmethod
    @abstractmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate: ...

    def __init__(self, context: BackendContext) -> None:
        self._context = context

    @abstractmethod
    def attach(self) -> None:
        """Wrap the models, so that their weights are on the device whenever they run."""

    @abstractmethod
    def finish(self) -> None:
        """A request has ended, perhaps with an error."""

    def counters(self) -> dict[str, float]:
        """What it has counted so far, under the names of the report's fields."""
        return {}


class NoOffloadBackend(OffloadBackend):
    """For a component that stays on the device."""

    mode = "device"
    granularity = "nothing"

    @classmethod
    def keeps_weights_on_host(cls, placement: Placement) -> bool:
        return False

    @classmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate:
        return MemoryEstimate(lasting_device_bytes=sizes.fixed_bytes)

    def attach(self) -> None:
        """There is nothing to move."""

    def finish(self) -> None:
        """There is nothing to move."""


def fullest_slots(sizes: Sequence[int], slots: int = SLOTS) -> int:
    """The most that the slots can hold at one time, if each holds one of these sizes."""
    return sum(sorted(sizes, reverse=True)[:slots])
