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
from diffusion_worker.offload.bundles import make_bundles, ring_bytes
from diffusion_worker.offload.model_weights import Block
from diffusion_worker.offload.param_group import ParamRef, clone_if_aliased

# Makes a context in which one block computes, once its weights are on their way to it.
BlockObserver = Callable[[Block], AbstractContextManager[object]]


class LayerwiseBackend(OffloadBackend):
    """Streams blocks through the pool's ring, which all components and all lanes share."""

    mode = "streamed"
    allows_resident_blocks = allows_compression = True

    @classmethod
    def slot_bytes(cls, sizes: Sequence[int], shards: int, slots: int) -> int:
        return ring_bytes(sizes, slots)

    @classmethod
    def estimate(cls, sizes: ComponentSizes) -> MemoryEstimate:
        weights = [block.weight_bytes for block in sizes.offloaded]
        padded = [block.device_bytes for block in sizes.offloaded]
        bundles = [sum(weights[index] for index in bundle) for bundle in make_bundles(padded)]
        return MemoryEstimate(
            lasting_device_bytes=sizes.fixed_bytes + sum(block.device_bytes for block in sizes.resident),
            resident_bytes=sum(block.weight_bytes for block in sizes.resident),
            peak_loaded_bytes=fullest_slots(bundles, sizes.slots),
            pinnable_bytes=sum(block.host_bytes for block in sizes.offloaded),
            bytes_per_call=sum(weights),
        )

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self.observer: BlockObserver | None = None
        self._pool = context.pool

    def attach(self) -> None:
        for block in self._context.weights.blocks_in(self.mode):
            block.params.on_fault(partial(self._fetch_weight, block))
            for models in self._context.lanes:
                module = models[block.placement.name].get_submodule(block.path)
                self._context.wrap_forward(module, partial(self._with_weights, block))

    def finish(self) -> None:
        """Start copying the blocks that the next request is expected to begin with."""
        self._pool.ring.finish()

    def _with_weights(self, block: Block, forward: Method) -> Method:
        pool = self._pool

        def streamed(*args: Any, **kwargs: Any) -> Any:
            pool.have_run.setdefault(block)
            ring = pool.ring
            slot = ring.enter(block)
            try:
                pool.await_arrival(block)
                if self.observer:
                    with self.observer(block):
                        output = forward(*args, **kwargs)
                else:
                    output = forward(*args, **kwargs)
                return clone_if_aliased(output, ring.addresses) if slot else output
            finally:
                if slot:
                    ring.leave(slot)

        return streamed

    def _fetch_weight(self, block: Block, ref: ParamRef) -> torch.Tensor:
        """A weight for use outside its block. It is a copy, since the caller may keep it."""
        if block in self._pool.in_place:  # It is on its way, or the caller has kept an old placeholder.
            self._pool.await_arrival(block)
            return ref.get()
        slot = self._pool.ring.hold(block)
        try:
            return ref.get().clone()
        finally:
            self._pool.ring.leave(slot)
