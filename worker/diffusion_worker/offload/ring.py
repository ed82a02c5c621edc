"""Streams blocks through a few slots of device memory.

Each slot knows its tenant, and a block checks on entry that it has a slot. So a skipped, repeated or
reordered block, or an exception, can only cost a copy. Views and events are all made in advance.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from diffusion_worker.offload.bundle import Bundle, Place, assign, detached
from diffusion_worker.offload.link import Berth, Link
from diffusion_worker.offload.order import Order
from diffusion_worker.platforms.base import Platform

SLOTS = 3  # One computes, one fills, and one absorbs the unevenness between blocks.


class _Slot:
    def __init__(self, memory: torch.Tensor, blocks: Sequence[Bundle], platform: Platform) -> None:
        self.berth = Berth(platform)
        self.cargo = [[(block.parcel, memory[: block.parcel.size])] for block in blocks]
        self.assignments = [block.at(memory) for block in blocks]
        self.tenant: int | None = None
        self.users = 0


def ring_bytes(sizes: Sequence[int]) -> int:
    return min(SLOTS, len(sizes)) * max(sizes, default=0)


class Ring:
    def __init__(
        self, blocks: Sequence[Bundle], order: Order, memory: torch.Tensor, link: Link, platform: Platform
    ) -> None:
        self.misses = 0
        self._blocks, self._order, self._link = blocks, order, link
        self._slots = [_Slot(part, blocks, platform) for part in memory.chunk(min(SLOTS, len(blocks)))]
        self._homes: list[_Slot | None] = [None] * len(blocks)
        self._idle = len(self._slots)
        self._addresses = range(memory.data_ptr(), memory.data_ptr() + memory.nbytes)
        for slot in self._slots:
            link.release(slot.berth)
        for index, block in enumerate(blocks):
            block.on_fault(partial(self._fetch, index))

    def around(self, block: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward`, with the block's weights in place while it runs."""

        def streamed(*args: Any, **kwargs: Any) -> Any:
            slot = self._enter(block)
            try:
                return detached(forward(*args, **kwargs), self._addresses)
            finally:
                self._leave(block, slot)

        return streamed

    def finish(self) -> None:
        """Between requests: get ready for the next one's first blocks."""
        self._order.finish()
        self._bring(self._order.starting_at(self._order.first, self._idle))

    def close(self) -> None:
        self._slots, self._homes = [], []

    def _enter(self, block: int) -> _Slot:
        slot = self._homes[block]
        if slot is None or not slot.users:
            if not self._idle:
                raise RuntimeError(
                    f"More than {SLOTS} streamed blocks call one another. Stream the outer ones."
                )
            self.misses += slot is None
            self._order.visit(block)
            self._bring(self._order.starting_at(block, self._idle))
            slot = self._homes[block]
            assert slot
            try:
                self._link.receive(slot.berth)
            except BaseException:
                self._evict(slot)
                raise
            assign(slot.assignments[block])
            self._idle -= 1
        slot.users += 1
        return slot

    def _leave(self, block: int, slot: _Slot) -> None:
        slot.users -= 1
        if not slot.users:
            self._idle += 1
            assign(self._blocks[block].vacant)
            self._link.release(slot.berth)

    def _bring(self, wanted: list[int]) -> None:
        for block in wanted:
            if self._homes[block] is None:
                slot = next(slot for slot in self._slots if not slot.users and slot.tenant not in wanted)
                self._evict(slot)
                self._link.send(slot.cargo[block], slot.berth)
                slot.tenant, self._homes[block] = block, slot
                self._blocks[block].usage.arrive(self._blocks[block].parcel.weight_bytes)

    def _evict(self, slot: _Slot) -> None:
        if slot.tenant is not None:
            bundle = self._blocks[slot.tenant]
            bundle.usage.visiting -= bundle.parcel.weight_bytes
            self._homes[slot.tenant] = None
            slot.tenant = None

    def _fetch(self, block: int, place: Place) -> torch.Tensor:
        """A weight for use outside its block. It is a copy, since the caller may keep it."""
        slot = self._enter(block)
        try:
            weight: torch.Tensor = place[0][place[1]]
            return weight.clone()
        finally:
            self._leave(block, slot)
