"""Pins offloaded weights in host memory, as far as the budget and the driver allow. The rest are staged."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import groupby
from operator import call, itemgetter
from typing import NamedTuple, TypeVar

import torch

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.compression.format import Segment
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.host import host_memory
from diffusion_worker.host.host_memory import Headroom
from diffusion_worker.host.read_ahead import READERS
from diffusion_worker.platforms.base import PinError, Platform, memory_to_pin
from diffusion_worker.weights.host.compressor import THREADS, Compressor
from diffusion_worker.weights.host.flat_buffer import FlatBuffer, map_ranges, page_offsets
from diffusion_worker.weights.host.pin_budget import PinBudget

# Makes a context for a call that could hang in the driver. The supervisor ends a rank that stays in it too
# long.
Watchdog = Callable[[], AbstractContextManager[object]]
T = TypeVar("T")


class PinCandidate(NamedTuple):
    """A flat buffer to pin, and the component that a fallback would name."""

    component: str
    buffer: FlatBuffer
    compress: bool = False  # Compress it first, unless it already has a backing.
    undo: ExitStack | None = None  # What unpins it, if that is not the Pinner's own.


class _Decision(NamedTuple):
    copy: bool  # Copy the buffer from where the loader left it.
    pin: bool


class Pinner:
    """Decides which weights are pinned, and pins them. All ranks must make it and call `pin_all` together.

    It pins nothing unless `enabled`, and no more than `cap` bytes or than host memory has room for. `measure`
    gives that room, if some of it is promised to others.
    """

    def __init__(
        self,
        platform: Platform,
        parallel_state: ParallelState,
        enabled: bool,
        cap: int | None,
        watchdog: Watchdog,
        undo: ExitStack,
        measure: Callable[[], Headroom] | None = None,
        readers: int = READERS,
    ) -> None:
        self.enabled, self._readers = enabled, readers
        self._platform, self._ranks, self._watchdog, self._undo = platform, parallel_state, watchdog, undo
        parallel_state.barrier()  # Measure the room only once every rank has loaded its models.
        own = (measure or host_memory.room)()
        room = min(parallel_state.all_gather_object(own), key=lambda room: room.free)
        self.budget = PinBudget(
            cap, room, parallel_state.world_size, parallel_state.layout.tensor, platform.host_growth
        )
        self._is_shared = parallel_state.layout.weight_group_size > 1
        self._is_mapped = host_memory.file_addresses()
        self._pinned, self._counting = 0, threading.Lock()
        self._refusal = ""  # What the driver said, once it has refused.
        self._failed: Counter[str] = Counter()  # The bytes that this left staged, by component.

    def pin_all(self, candidates: Sequence[PinCandidate]) -> None:
        """Pin these buffers, several at a time. If there is not room for all, the first ones get it.

        A buffer that already has a backing, as in the host store, is pinned there.
        """
        left = list(candidates)
        # Compressed sizes are not known in advance. So each round takes as many buffers as would fit plain,
        # and what they save makes room for the next.
        while self.enabled and any(self._ranks.all_gather_object(any(map(_is_to_compress, left)))):
            fitting = self.budget.count_fitting([self._size_and_cost(each.buffer.stored) for each in left])
            if not (count := min(self._ranks.all_gather_object(fitting))):
                break
            taken, left = left[:count], left[count:]
            self._compress([each.buffer for each in taken if _is_to_compress(each)])
            self._pin_as_stored(taken)
        self._pin_as_stored(left)

    def _pin_as_stored(self, given: Sequence[PinCandidate]) -> None:
        candidates = [each._replace(buffer=each.buffer.stored) for each in given]
        decisions = [self._decide(candidate) for candidate in candidates]
        # A weight group shares these buffers, so all of its ranks follow the first one's decisions.
        decisions = self._ranks.of_weight_group(self._ranks.all_gather_object(decisions))[0]
        if self._is_shared:
            self._share(
                [c.buffer for c, decision in zip(candidates, decisions, strict=True) if decision.copy]
            )
        pairs = zip(candidates, decisions, strict=True)
        self._move(
            [(c.buffer, partial(self._carry_out, c, decision)) for c, decision in pairs], self._readers
        )

    def fallbacks(self) -> list[Failure]:
        """What could not be pinned."""
        failed = [
            Failure(Reason.PINNING_FAILED, f"{size} bytes of {name} are staged: {self._refusal}.", name)
            for name, size in self._failed.items()
        ]
        return [*self.budget.fallbacks(), *failed]

    def _compress(self, buffers: Sequence[FlatBuffer]) -> None:
        """Give each buffer a backing that can be pinned, in which it is compressed if it shrinks."""
        ranks, costs = self._ranks, [buffer.bytes_at(self._is_mapped) for buffer in buffers]
        found: dict[int, Sequence[Segment]] = {}

        def compress(index: int) -> None:
            buffer, backing = buffers[index], backings[index]
            if index % ranks.layout.weight_group_size == ranks.weight_rank:
                found[index] = compressor.to_host(
                    buffer, lambda at, part: backing[at:][: len(part)].copy_(part)
                )
                if not found[index]:
                    buffer.fill(backing)
            buffer.set_backing(backing)  # This frees its old memory. It is not read until the end.
            host_memory.return_freed_memory()

        with ExitStack() as undo:
            sizes = [buffer.size for buffer in buffers]
            backings = self._shared_memory(sizes, undo) if self._is_shared else [*map(memory_to_pin, sizes)]
            compressor = Compressor(self._platform, sizes, self._watchdog, undo)
            self._move([(buffer, partial(compress, index)) for index, buffer in enumerate(buffers)], THREADS)
            for theirs in ranks.of_weight_group(ranks.all_gather_object(found)):
                found |= theirs
        for index, buffer in enumerate(buffers):
            buffer.set_backing(backings[index], found[index])
            self.budget.take_room(max(0, costs[index] - buffer.size + buffer.stored.size))

    def _move(self, moves: Sequence[tuple[FlatBuffer, Callable[[], None]]], threads: int) -> None:
        """Call the function that moves each buffer."""
        # A buffer in the heap is held twice while it moves, so those move one at a time.
        in_files = [(2 * buffer.bytes_at(self._is_mapped) >= buffer.size, move) for buffer, move in moves]
        for side_by_side, group in groupby(in_files, itemgetter(0)):
            work = [move for _, move in group]
            in_threads(self._platform, work, threads if side_by_side else 1)

    def _carry_out(self, candidate: PinCandidate, decision: _Decision) -> None:
        buffer = candidate.buffer
        was_in_heap = buffer.bytes_at(self._is_mapped) < buffer.size
        if decision.pin:
            self._pin(candidate.component, buffer, candidate.undo or self._undo)
        if decision.copy and buffer.needs_cast:  # Cast it once now, or every step would do so.
            buffer.fill(backing := torch.empty(buffer.size, dtype=torch.uint8))
            buffer.set_backing(backing)
        if was_in_heap:
            host_memory.return_freed_memory()

    def _size_and_cost(self, buffer: FlatBuffer) -> tuple[int, int]:
        """Only bytes that are mapped from a checkpoint cost new memory. Those in the heap would just move."""
        return buffer.size, buffer.bytes_at(self._is_mapped) if buffer.backing is None else 0

    def _decide(self, candidate: PinCandidate) -> _Decision:
        component, buffer, *_ = candidate
        size, cost = self._size_and_cost(buffer)
        pin = self.enabled and self.budget.reserve(component, size, cost)
        if pin or buffer.backing is not None:
            return _Decision(copy=buffer.backing is None, pin=pin)
        in_every_heap = self._is_shared and 2 * cost < buffer.size
        return _Decision(copy=(buffer.needs_cast or in_every_heap) and self.budget.take_room(cost), pin=False)

    def _share(self, buffers: Sequence[FlatBuffer]) -> None:
        """Move buffers into memory that the weight group shares."""
        ranks = self._ranks
        with ExitStack() as files:
            backings = self._shared_memory([buffer.size for buffer in buffers], files)
            for index, (buffer, backing) in enumerate(zip(buffers, backings, strict=True)):
                if index % ranks.layout.weight_group_size == ranks.weight_rank:
                    buffer.fill(backing)
                buffer.set_backing(backing)
                host_memory.return_freed_memory()
            ranks.barrier()

    def _shared_memory(self, sizes: Sequence[int], files: ExitStack) -> list[torch.Tensor]:
        """Ranges of one anonymous file for the weight group. Unlike /dev/shm, it has no size limit.

        The ranks must meet again before `files` closes. Pages that are never written cost nothing.
        """
        files.callback(os.close, own := host_memory.anonymous_file("weights"))
        os.ftruncate(own, size := page_offsets(sizes)[-1])
        first = self._ranks.of_weight_group(self._ranks.all_gather_object(f"/proc/{os.getpid()}/fd/{own}"))[0]
        files.callback(os.close, common := os.open(first, os.O_RDWR))
        return map_ranges(common, sizes) if size else []

    def _pin(self, component: str, buffer: FlatBuffer, undo: ExitStack) -> None:
        if not self._refusal:  # A driver that refused once is not asked again.
            try:
                with self._watchdog():
                    if buffer.backing is None:
                        chunks = self._platform.pinned(buffer.size, undo)
                    else:
                        buffer.pinned = self._platform.pin_in_place(buffer.backing, undo)
            except (PinError, OSError) as error:
                self._refusal = f"after {self._pinned} bytes the driver said: {error}"
            else:
                if buffer.backing is None:
                    buffer.move_to(chunks)
                with self._counting:
                    self._pinned += buffer.size
                return
        with self._counting:
            self._failed[component] += buffer.size


def in_threads(platform: Platform, work: Sequence[Callable[[], T]], threads: int = READERS) -> list[T]:
    """Do all of the work, or raise its first error once no thread is busy with it any longer."""
    if threads == 1 or not platform.pins_in_threads:
        return list(map(call, work))
    pool = ThreadPoolExecutor(threads, "pinning", platform.enter_thread)
    try:
        return list(pool.map(call, work))
    finally:
        pool.shutdown(cancel_futures=True)


def _is_to_compress(candidate: PinCandidate) -> bool:
    buffer = candidate.buffer
    return candidate.compress and buffer.expected_bytes is not None and buffer.stored.backing is None
