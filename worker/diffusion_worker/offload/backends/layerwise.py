"""Layerwise offload: copies each block into the ring while the blocks before it run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from diffusion_worker.hooks import Method
from diffusion_worker.offload.backends.base import (
    BackendContext,
    ComponentSizes,
    MemoryEstimate,
    OffloadBackend,
    fullest_slots,
)
from diffusion_worker.offload.buckets import make_buckets
from diffusion_worker.offload.model_weights import Block
from diffusion_worker.offload.param_group import ParamRef, clone_if_aliased
from diffusion_worker.offload.ring import Ring

# Makes a context in which one block computes, once its weights are on their way to it.
BlockObserver = Callable[[Block], AbstractContextManager[object]]


class LayerwiseBackend(OffloadBackend):
    """Streams blocks through one ring, which all components and all lanes share.

    The manager may close the ring and open another, once the warm-up has shown the order of the blocks.
    """

    mode = "streamed"
    shares_copier = True
    allows_resident_blocks = True

    @classmethod
    def slot_bytes(cls, padded_sizes: Sequence[int], dp_size: int, slots: int) -> int:
        return min(slots, len(padded_sizes)) * max(padded_sizes, default=0)

    @classmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate:
        weights = [block.weight_bytes for block in sizes.offloaded]
        padded = [block.padded_bytes for block in sizes.offloaded]
        buckets = [sum(weights[index] for index in bucket) for bucket in make_buckets(padded)]
        return MemoryEstimate(
            lasting_device_bytes=sizes.fixed_bytes + sum(block.padded_bytes for block in sizes.resident),
            resident_bytes=sum(block.weight_bytes for block in sizes.resident),
            peak_loaded_bytes=fullest_slots(buckets, sizes.slots),
            pinnable_bytes=sum(padded),
            bytes_per_call=sum(weights),
        )

    def __init__(self, context: BackendContext, slot_memory: torch.Tensor) -> None:
        super().__init__(context, slot_memory)
        self.observer: BlockObserver | None = None
        self._blocks = [block for block in context.weights.blocks if block.placement.mode == self.mode]
        self._have_run: dict[Block, None] = {}  # In the order of their first calls.
        self._earlier_misses = 0
        self._ring = self._new_ring(slot_memory, context.slots)
        context.undo.callback(lambda: self._ring.close())

    @property
    def run_order(self) -> list[Block]:
        """The blocks, in the order of their first calls. One that has not run stays after its neighbour."""
        rank = {block: number for number, block in enumerate(self._have_run)}
        keys, last = {}, -1
        for block in self._blocks:
            keys[block] = last = rank.get(block, last)
        return sorted(self._blocks, key=keys.__getitem__)

    @property
    def guessed_the_order(self) -> bool:
        """Whether the ring was built for the order in which the blocks have run."""
        return self.run_order == self._blocks

    @property
    def deepest_nesting(self) -> int:
        """The most slots that blocks which call one another have held at one time."""
        return self._ring.deepest

    def attach(self) -> None:
        for block in self._blocks:
            block.params.on_fault(partial(self._fetch_weight, block))
            for models in self._context.lanes:
                module = models[block.placement.name].get_submodule(block.path)
                self._context.wrap_forward(module, partial(self._with_weights, block))
        self.finish()

    def finish(self) -> None:
        """Start copying the blocks that the next request is expected to begin with."""
        self._ring.finish()

    def counters(self) -> dict[str, float]:
        return {"prefetch_misses": self._earlier_misses + self._ring.misses}

    def close_ring(self) -> None:
        """Wait for the copies under way, and let go of the slots. No block may run until `open_ring`."""
        self._context.shared_copier.drain()
        self._ring.close()

    def open_ring(self, slot_memory: torch.Tensor, slots: int) -> None:
        self._earlier_misses += self._ring.misses
        self._blocks = self.run_order
        self._ring = self._new_ring(slot_memory, slots)
        self.finish()

    def _new_ring(self, memory: torch.Tensor, slots: int) -> Ring:
        context = self._context
        resident, copier = context.weights.resident, context.shared_copier
        return Ring(self._blocks, resident, memory, slots, copier, context.platform, context.interleaver)

    def _with_weights(self, block: Block, forward: Method) -> Method:
        def streamed(*args: Any, **kwargs: Any) -> Any:
            self._have_run.setdefault(block)
            slot = self._ring.enter(block)
            try:
                if self.observer:
                    with self.observer(block):
                        output = forward(*args, **kwargs)
                else:
                    output = forward(*args, **kwargs)
                return clone_if_aliased(output, self._ring.addresses) if slot else output
            finally:
                if slot:
                    self._ring.leave(slot)

        return streamed

    def _fetch_weight(self, block: Block, ref: ParamRef) -> torch.Tensor:
        """A weight for use outside its block. It is a copy, since the caller may keep it."""
        if block in self._context.weights.resident:  # The caller has kept a placeholder from before.
            return ref.get()
        slot = self._ring.hold(block)
        try:
            return ref.get().clone()
        finally:
            self._ring.leave(slot)
