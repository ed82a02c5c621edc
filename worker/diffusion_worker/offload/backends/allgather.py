"""AllGather offload: each rank copies its shard of a block from the host, and gathers its weight group's.

Copying, gathering and computing each have a stream. So with three slots, they work on three blocks at once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from diffusion_worker.compat.torch_compat import profiler_range
from diffusion_worker.offload.backends.base import (
    BackendContext,
    ComponentSizes,
    MemoryEstimate,
    fullest_slots,
)
from diffusion_worker.offload.backends.gather import GatherBackend
from diffusion_worker.offload.block_sources import source_of
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.offload.copier import CopyOp, SlotEvents
from diffusion_worker.offload.param_group import ParamGroup, ParamRef, assign, clone_if_aliased
from diffusion_worker.weights.host.flat_buffer import aligned


def _shard_bytes(size: int, shards: int) -> int:
    return aligned(-(-size // shards))


class _Slot:
    """One range of device memory, with what it takes to put each block into it."""

    def __init__(self, memory: torch.Tensor, groups: Sequence[ParamGroup], context: BackendContext) -> None:
        self.events, self.gathered = SlotEvents(context.platform), context.platform.event()
        self.assignments = [params.loaded_at(memory) for params in groups]
        self.held: ParamGroup | None = None
        self.own_shards: list[CopyOp] = []
        self.all_shards: list[torch.Tensor] = []
        own, shards = context.parallel_state.weight_rank, context.parallel_state.layout.weight_group_size
        for params in groups:
            size = _shard_bytes(params.source.device_bytes, shards)
            start = own * size
            shard = params.flat_buffer.part(start, start + size)
            self.own_shards.append(CopyOp(source_of(shard), memory[start : start + shard.size]))
            self.all_shards.append(memory[: size * shards])


class AllGatherBackend(GatherBackend):
    """Streams blocks like the layerwise backend, but each rank copies only its own shard over PCIe."""

    mode = "gathered"

    @classmethod
    def slot_bytes(cls, sizes: Sequence[int], shards: int, slots: int) -> int:
        return SLOTS * shards * _shard_bytes(max(sizes, default=0), shards)

    @classmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate:
        weights = [block.weight_bytes for block in sizes.offloaded]
        return MemoryEstimate(
            lasting_device_bytes=sizes.fixed_bytes + sum(block.device_bytes for block in sizes.resident),
            resident_bytes=sum(block.weight_bytes for block in sizes.resident),
            peak_loaded_bytes=fullest_slots(weights),
            pinnable_bytes=sum(block.host_bytes for block in sizes.offloaded),
            bytes_per_call=sum(weights) // sizes.shards,
        )

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._blocks = blocks = context.weights.blocks_in(self.mode)
        self._groups, self._parallel_state = [block.params for block in blocks], context.parallel_state
        sizes = [params.source.device_bytes for params in self._groups]
        size = self.slot_bytes(sizes, self._parallel_state.layout.weight_group_size, SLOTS)
        slot_memory = context.pool.allocate_slots(size, context.undo)
        self._slots = [_Slot(part, self._groups, context) for part in slot_memory.chunk(SLOTS)]
        self._addresses = range(slot_memory.data_ptr(), slot_memory.data_ptr() + slot_memory.nbytes)
        context.undo.callback(self._slots.clear)
        sources = [copy.source for copy in self._slots[0].own_shards]
        self._copier = context.open_copier(sources, consumer=self._stream)
        context.undo.callback(self._stream.synchronize)
        for slot in self._slots:
            self._compute.record(slot.events.free)
        for params in self._groups:
            params.on_fault(partial(self._fetch_weight, params))

    def fetch(self, block: int, slot: int) -> None:
        target = self._slots[slot]
        self._copier.send([target.own_shards[block]], target.events)

    def gather(self, block: int, slot: int) -> None:
        target, params = self._slots[slot], self._groups[block]
        self._copier.receive(target.events)
        with profiler_range("offload.gather"):
            self._stream.run(partial(self._parallel_state.all_gather_shards, target.all_shards[block]))
        self._stream.record(target.gathered)
        # This frees the slot if only other ranks run the block. If ours runs it, `run` records the event
        # again.
        self._copier.release(target.events)
        if target.held:
            target.held.stats.loaded -= target.held.flat_buffer.weight_bytes
        size, target.held = params.flat_buffer.weight_bytes, params
        streamed = min(size, target.own_shards[block].source.link_bytes)
        params.stats.record_load(size, streamed, gathered=size - streamed)

    def run(self, block: int, slot: int, forward: Callable[[], Any]) -> Any:
        target = self._slots[slot]
        with profiler_range("offload.wait"):
            self._compute.wait(target.gathered)
        self.stalled.stop()
        assign(target.assignments[block])
        try:
            return clone_if_aliased(forward(), self._addresses)
        finally:
            assign(self._groups[block].unloaded)
            self._compute.record(target.events.free)

    def _fetch_weight(self, params: ParamGroup, ref: ParamRef) -> torch.Tensor:
        """A weight for use outside its block. It comes whole from the host, so no other rank is needed."""
        return self._context.platform.upload(params.read(ref))
