"""HSDP: FSDP2 keeps one shard of each block on each rank of a weight group, in device or host memory.

With its own hooks, FSDP2 would need every rank to run every block. So each block is sharded inside a holder
module that is never called. The communication thread calls `unshard` and `reshard`, on a stream of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from diffusion_worker.compat.torch_compat import profiler_range
from diffusion_worker.host.host_memory import return_freed_memory
from diffusion_worker.offload.backends.base import (
    BackendContext,
    ComponentSizes,
    MemoryEstimate,
    fullest_slots,
)
from diffusion_worker.offload.backends.gather import GatherBackend
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.offload.copier import SlotEvents
from diffusion_worker.offload.model_weights import UnpackedBlock
from diffusion_worker.offload.param_group import Weight, WeightStats, bytes_of
from diffusion_worker.offload.placement import Placement


@dataclass(frozen=True)
class _ShardedBlock:
    holder: Any
    size: int  # Of all its shards together.
    resident: bool  # Its shard stays on the device.
    stats: WeightStats


class FsdpBackend(GatherBackend):
    """Shards blocks with FSDP2, which holds the weights and allocates their device memory itself."""

    mode = "sharded"
    packs_weights = False
    allows_resident_blocks = True

    @classmethod
    def keeps_weights_on_host(cls, placement: Placement) -> bool:
        return placement.resident != set(placement.blocks)

    @classmethod
    def host_bytes(cls, weights: Sequence[Weight], shards: int) -> int:
        """FSDP2 pins each shard with torch's allocator, which rounds it up to a power of two."""
        sizes = [-(-bytes_of([weight]) // shards) for weight in weights]
        return shards * sum(1 << (shard - 1).bit_length() for shard in sizes)

    @classmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate:
        weights = [block.weight_bytes for block in (*sizes.resident, *sizes.offloaded)]
        resident = sum(block.weight_bytes // sizes.shards for block in sizes.resident)
        return MemoryEstimate(
            # FSDP2 holds a whole block for each slot, and a buffer for the one that it is gathering.
            lasting_device_bytes=sizes.fixed_bytes + resident + (SLOTS + 1) * max(weights),
            resident_bytes=resident,
            peak_loaded_bytes=fullest_slots(weights),
            pinnable_bytes=sum(block.host_bytes for block in sizes.offloaded) // sizes.shards,
            bytes_per_call=sum(block.weight_bytes for block in sizes.offloaded) // sizes.shards,
        )

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        platform, self._shards = context.platform, context.parallel_state.layout.weight_group_size
        self._mesh = DeviceMesh.from_group(context.parallel_state.weight_group, platform.device.type)
        self._events = [SlotEvents(platform) for _ in range(SLOTS)]
        self._held: list[int | None] = [None] * SLOTS  # The block in each slot.
        self._running: set[int] = set()
        self._sharded: list[_ShardedBlock] = []
        context.undo.callback(self._sharded.clear)
        context.undo.callback(self._stream.synchronize)
        self._blocks = blocks = [
            block for block in context.weights.unpacked if block.placement.mode == self.mode
        ]
        for block in blocks:
            self._sharded.append(self._shard(block))
            return_freed_memory()
        # The blocks were sharded on the compute stream, so the first gather must wait for that.
        self._compute.record(self._events[0].free)
        self._stream.wait(self._events[0].free)

    def gather(self, block: int, slot: int) -> None:
        if block in self._running:
            raise RuntimeError("Sharded blocks call one another in an order that changes. Use AllGather.")
        # FSDP2 skips the collective for a block that is still whole, and the other ranks would then hang.
        for stale in (n for n, held in enumerate(self._held) if n == slot or held == block):
            self._reshard(stale)
        sharded, self._held[slot] = self._sharded[block], block
        with profiler_range("offload.gather"):
            self._stream.run(lambda: sharded.holder.unshard(async_op=True).wait())
        self._stream.record(self._events[slot].ready)
        own = sharded.size // self._shards
        sharded.stats.record_load(sharded.size, own, gathered=sharded.size - own)
        sharded.stats.streamed -= own if sharded.resident else 0

    def run(self, block: int, slot: int, forward: Callable[[], Any]) -> Any:
        with profiler_range("offload.wait"):
            self._compute.wait(self._events[slot].ready)
        self.stalled.stop()
        self._running.add(block)
        try:
            return forward()
        finally:
            self._running.discard(block)
            self._compute.record(self._events[slot].free)

    def _shard(self, block: UnpackedBlock) -> _ShardedBlock:
        """Shard the block's own weights. Its others, such as those that it shares, stay whole."""
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard  # A slow import.

        name, pinner = block.placement.name, self._context.pinner
        stats, resident = self._context.weights.stats[name], block.path in block.placement.resident
        size, padded = bytes_of(block.weights), self.host_bytes(block.weights, self._shards)
        pinned = (
            pinner.enabled and not resident and pinner.budget.reserve(name, padded // self._shards, padded)
        )
        stats.pinned += padded // self._shards if pinned else 0
        stats.resident += size // self._shards if resident else 0
        own = {id(weight.get()) for weight in block.weights}
        policy = OffloadPolicy() if resident else CPUOffloadPolicy(pinned and self._mesh.device_type != "cpu")
        with self._context.pool.watchdog():
            holder = fully_shard(
                nn.Sequential(block.module),
                mesh=self._mesh,
                offload_policy=policy,
                ignored_params={tensor for tensor in block.module.parameters() if id(tensor) not in own},
            )
        return _ShardedBlock(holder, size, resident, stats)

    def _reshard(self, slot: int) -> None:
        if (block := self._held[slot]) is not None:
            sharded, self._held[slot] = self._sharded[block], None
            self._stream.wait(self._events[slot].free)
            self._stream.run(sharded.holder.reshard)
            sharded.stats.loaded -= sharded.size
