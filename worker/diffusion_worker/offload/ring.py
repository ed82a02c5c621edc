"""The ring: a few slots of device memory, through which blocks are streamed.

Each slot knows which bucket of blocks it holds, and a block checks on entry that it is in a slot. So a block
that is skipped, repeated or run out of order costs at most an extra copy, and so does an exception. All views
and events are made in advance, so a step allocates nothing.
"""

from collections.abc import Collection, Sequence
from itertools import groupby

import torch

from diffusion_worker.offload.buckets import make_buckets
from diffusion_worker.offload.copier import CopyOp, H2DCopier, SlotEvents
from diffusion_worker.offload.interleaver import Interleaver
from diffusion_worker.offload.model_weights import Block
from diffusion_worker.offload.param_group import Assignment, assign
from diffusion_worker.offload.prefetch import PrefetchPredictor, merged
from diffusion_worker.platforms.base import Platform

Bucket = Sequence[Block]  # Neighbouring blocks that are copied into one slot together.


class Slot:
    """One range of device memory, with the copies and assignments that would put each bucket into it."""

    def __init__(self, memory: torch.Tensor, buckets: Sequence[Bucket], platform: Platform) -> None:
        self.events = SlotEvents(platform)
        self.copies: list[list[CopyOp]] = []
        self.assignments: list[list[Assignment]] = []
        for bucket in buckets:
            sizes = [block.params.flat_buffer.size for block in bucket]
            targets = list(zip(bucket, memory[: sum(sizes)].split(sizes), strict=True))
            self.copies.append([CopyOp(block.params.flat_buffer, target) for block, target in targets])
            self.assignments.append([a for block, target in targets for a in block.params.loaded_at(target)])
        self.bucket: int | None = None  # The one that it holds, or that is on its way.
        self.users = 0  # The blocks that are running from it. One block may call another.


class Ring:
    """Streams `blocks`, which are in the order in which they are expected to run, except the `resident` ones.

    `memory` has room for `slots` of the largest streamed block, or for one of each if they are fewer.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        resident: Collection[Block],
        memory: torch.Tensor,
        slots: int,
        copier: H2DCopier,
        platform: Platform,
        interleaver: Interleaver,
    ) -> None:
        streamed = [block for block in blocks if block not in resident]
        self.addresses = range(memory.data_ptr(), memory.data_ptr() + memory.nbytes)
        self.misses = 0
        self.deepest = 0  # The most slots that have been in use at one time.
        self._copier, self._interleaver = copier, interleaver
        self._buckets, successors = _buckets_and_successors(streamed)
        self._position_of = {block: position for position, block in enumerate(blocks)}
        self._bucket_of = {block: index for index, bucket in enumerate(self._buckets) for block in bucket}
        # Resident blocks that run between two blocks of one bucket, which must then keep its slot.
        self._within = {
            block: index
            for index, bucket in enumerate(self._buckets)
            for block in blocks[self._position_of[bucket[0]] : self._position_of[bucket[-1]]]
        }
        self._predictors = [PrefetchPredictor(successors) for _ in range(interleaver.lanes)]
        self._at: dict[int, int | None] = {}  # The bucket that each active lane needs now, if any.
        self._stats = [bucket[0].params.stats for bucket in self._buckets]
        self._sizes = [sum(block.params.flat_buffer.weight_bytes for block in b) for b in self._buckets]
        self._unloaded = [[a for block in bucket for a in block.params.unloaded] for bucket in self._buckets]
        parts = memory.chunk(min(slots, len(streamed))) if streamed else []
        self._slots = [Slot(part, self._buckets, platform) for part in parts]
        self._slot_of: list[Slot | None] = [None] * len(self._buckets)
        self._idle = len(self._slots)  # How many slots no block is running from.
        self._latest: int | None = None  # The bucket that compute last waited for.
        for slot in self._slots:
            self._copier.release(slot.events)

    def enter(self, block: Block) -> Slot | None:
        """Wait for the block's turn and its weights. Pass the slot to `leave`. A resident block has none."""
        bucket = self._bucket_of.get(block)
        # A lane must not pause while it holds a slot, since the others could then run out of slots.
        if self._slots and self._idle == len(self._slots):
            self._at[self._interleaver.current] = self._within.get(block) if bucket is None else bucket
            self._interleaver.meet(self._position_of[block])
            if bucket is None:  # The slot of the last streamed block can be filled while this one runs.
                self._prefetch(self._upcoming(None))
        return None if bucket is None else self.hold(block)

    def hold(self, block: Block) -> Slot:
        """Like `enter` for a streamed block, but no other lane runs first."""
        bucket = self._bucket_of[block]
        slot = self._slot_of[bucket]
        if slot is None or not slot.users:
            if not self._idle:
                raise RuntimeError(
                    f"More than {len(self._slots)} streamed blocks call one another. Stream the outer ones."
                )
            self._predictors[self._interleaver.current].visit(bucket)
            # The latest bucket has already arrived, and the next buckets are on their way.
            if slot is None or bucket != self._latest:
                slot = self._wait_for(bucket)
            assign(slot.assignments[bucket])
            self._idle -= 1
            self.deepest = max(self.deepest, len(self._slots) - self._idle)
        slot.users += 1
        return slot

    def leave(self, slot: Slot) -> None:
        slot.users -= 1
        if not slot.users:
            assert slot.bucket is not None
            self._idle += 1
            assign(self._unloaded[slot.bucket])
            self._copier.release(slot.events)

    def finish(self) -> None:
        """The running lane's request has ended. If no other is under way, prepare for the next."""
        predictor = self._predictors[self._interleaver.current]
        predictor.finish()
        self._at.pop(self._interleaver.current, None)
        if self._slots and not self._at:
            self._latest = None
            self._prefetch(predictor.starting_at(predictor.first, self._idle))

    def close(self) -> None:
        """Let go of the slots' memory. The copier must have drained."""
        for slot in self._slots:
            self._evict(slot)
        self._slots = []

    def _wait_for(self, bucket: int) -> Slot:
        self.misses += self._slot_of[bucket] is None
        self._latest = None
        self._prefetch(self._upcoming(bucket))
        slot = self._slot_of[bucket]
        assert slot
        try:
            self._copier.receive(slot.events)
        except BaseException:
            self._evict(slot)
            raise
        self._latest = bucket
        return slot

    def _upcoming(self, bucket: int | None) -> list[int]:
        """The buckets for the idle slots, in the order in which the lanes will need them."""
        needs = self._at | {self._interleaver.current: bucket} if bucket is not None else self._at
        chains = [self._predictors[lane].starting_at(at, self._idle) for lane, at in needs.items()]
        if len(chains) == 1:
            return chains[0]
        return merged(chains, (self._latest or 0) if bucket is None else bucket, self._idle)

    def _prefetch(self, wanted: list[int]) -> None:
        for bucket in wanted:
            if self._slot_of[bucket] is None:
                slot = next(slot for slot in self._slots if not slot.users and slot.bucket not in wanted)
                self._evict(slot)
                self._copier.send(slot.copies[bucket], slot.events)
                slot.bucket, self._slot_of[bucket] = bucket, slot
                self._stats[bucket].record_load(self._sizes[bucket])

    def _evict(self, slot: Slot) -> None:
        if slot.bucket is not None:
            self._stats[slot.bucket].loaded -= self._sizes[slot.bucket]
            self._slot_of[slot.bucket] = None
            self._latest = None if self._latest == slot.bucket else self._latest
            slot.bucket = None


def _buckets_and_successors(blocks: Sequence[Block]) -> tuple[list[Bucket], list[int]]:
    """The first guess at the order is that components run one after another, and that a DiT repeats."""
    buckets: list[Bucket] = []
    successors: list[int] = []
    for placement, group in groupby(blocks, lambda block: block.placement):
        own, first = list(group), len(buckets)
        sizes = [block.params.flat_buffer.size for block in own]
        buckets += [[own[index] for index in indices] for indices in make_buckets(sizes)]
        successors += [*range(first + 1, len(buckets)), first if placement.role == "dit" else len(buckets)]
    return buckets, [successor % len(buckets) for successor in successors]
