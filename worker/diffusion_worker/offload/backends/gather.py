"""The base of AllGather and FSDP, where each rank has a shard of a block and a collective makes it whole."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from diffusion_worker.offload.backends.base import BackendContext, OffloadBackend
from diffusion_worker.offload.backends.coordinator import CollectiveCoordinator
from diffusion_worker.offload.model_weights import Block, UnpackedBlock


class GatherBackend(OffloadBackend):
    """A backend that gathers blocks from several ranks into its slots.

    A subclass says how, in `fetch`, `gather` and `run`. The `CollectiveCoordinator` decides when.
    """

    # A subclass sets them. Those three methods get an index into them.
    _blocks: Sequence[Block | UnpackedBlock]
    _coordinator: CollectiveCoordinator

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._compute, self._stream = context.platform.compute, context.platform.stream()
        # The coordinator starts this when a block is called, and `run` stops it once it has waited.
        self.stalled = context.platform.stopwatch(self._compute)

    def fetch(self, block: int, slot: int) -> None:
        """On the communication thread: begin to copy this rank's shard. Its gather may never follow."""

    @abstractmethod
    def gather(self, block: int, slot: int) -> None:
        """On the communication thread: issue the collective that makes a block whole in a slot."""

    @abstractmethod
    def run(self, block: int, slot: int, forward: Callable[[], Any]) -> Any:
        """On the compute thread: wait for the block, run it, and release its slot."""

    def attach(self) -> None:
        context, owners = self._context, [block.placement.name for block in self._blocks]
        self._coordinator = coordinator = CollectiveCoordinator(owners, self, context.parallel_state)
        context.undo.callback(coordinator.close)
        for index, block in enumerate(self._blocks):
            context.wrap_forward(block.module, partial(coordinator.around_block, index))
        for placement in context.placements:
            name, model = placement.name, context.lanes[0][placement.name]
            is_split = placement.role == "dit" and context.parallel_state.layout.splits_requests
            if is_split:  # A guessed guidance pass begins before the wrappers of offload are entered.
                context.undo.enter_context(model.register_forward_pre_hook(lambda *_: coordinator.hold()))
            if name in owners:
                context.wrap_forward(model, partial(coordinator.around_model, name))
            elif is_split:
                context.wrap_forward(model, coordinator.around_split)
            elif placement.role != "other":
                context.wrap_entry_methods(name, coordinator.around_other)

    def finish(self) -> None:
        self._coordinator.finish()

    def counters(self) -> dict[str, float]:
        return {"prefetch_misses": self._coordinator.misses, "stall_seconds": float(self.stalled.read()[0])}
