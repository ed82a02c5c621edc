"""Keeps the ranks' collectives in one order, although each rank runs a different request.

Only one thread of a rank ever gathers weights: its communication thread. These threads work in rounds. In
each round they tell each other which blocks their ranks need, and then they all gather the same blocks. So a
rank that is idle, decoding, failed or cancelled still takes part, without computing anything.

The compute thread takes the blocks that it asked for as they arrive. If it reaches a block that it did not
expect, it asks again, and it remembers the new order for the next call of that model.

After a call of a gathered model, a rank's communication thread waits to hear whether another call follows.
That keeps ranks that run the same model in the same round, without any timer.

A note on two kinds of collective. Where a rank group splits a request, its compute threads issue collectives
too, on other communicators: all-to-alls for context parallelism, and sums for tensor parallelism. A
collective's kernel waits on the device for its peers, and may hold up whatever was launched after it. A
cudaMalloc, a cudaFree or a synchronisation between two launches is enough for that. So if two ranks launched
a gather and an all-to-all in different orders, each could wait for the other for ever.

Such a rank therefore *holds* its communication thread, from before a model runs until `finish`. A held thread
launches gathers only while the compute thread is *parked* in this class, and the compute thread goes on only
when no more can be launched: the next block has been gathered too, or the slots are full, or the round is
over. A launch does not wait for the device, and copies are no collectives and are never held. So one block
still computes while the next is gathered and the one after it is copied:

    parked before block 1   launch gather 2
    block 1                 launch all-to-alls      on the device: block 1, gather 2, copy 3
    parked before block 2   launch gather 3

1. All ranks launch the gathers in one order, the schedule's.
2. The ranks of a rank group launch their own collectives in one order, since they run the same code.
3. They also interleave the two alike. A hold begins in the same round for all, because a round serves a rank
   group only once all of its ranks have asked. From then on, which gathers are launched at a parking place
   follows from the schedule and the blocks that have run, and never from timing. Once a hold has ended, they
   launch nothing of their own until the next.
4. Two rank groups have only the gathers in common, so these orders merge into one for the whole pod. Every
   peer of the first unfinished collective in it has launched nothing else that is unfinished. So it ends,
   wherever a device or its driver makes one launch wait for an earlier one.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.hooks import Method
from diffusion_worker.offload.backends.gather_schedule import (
    NO_BLOCKS,
    Need,
    common_need,
    is_subsequence,
    schedule,
)
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.platforms.base import Stopwatch
from diffusion_worker.platforms.errors import is_out_of_memory

log = logging.getLogger(__name__)
_GATHERED_AHEAD = 2  # The block that a held rank is about to run, and the next.
_IDLE_SECONDS = 0.02  # The pause after a round in which no rank needed anything.


class Gatherer(Protocol):
    """What the coordinator needs of a backend. `GatherBackend` describes these."""

    stalled: Stopwatch

    def fetch(self, block: int, slot: int) -> None: ...
    def gather(self, block: int, slot: int) -> None: ...
    def run(self, block: int, slot: int, forward: Callable[[], Any]) -> Any: ...


class CollectiveCoordinator:
    """Runs a rank's communication thread. Blocks are numbered, and `owners` names the model of each."""

    def __init__(self, owners: Sequence[str], backend: Gatherer, parallel_state: ParallelState) -> None:
        self.misses = 0
        self._owners, self._backend, self._parallel_state = owners, backend, parallel_state
        self._layout = parallel_state.layout
        self._orders = {name: tuple(n for n, o in enumerate(owners) if o == name) for name in set(owners)}
        self._learned: set[str] = set()
        self._seen: dict[int, None] = {}
        self._changed = threading.Condition()  # It guards all the attributes below.
        self._asked: Need = ()  # What the compute thread needs, until a round has scheduled it.
        # The blocks that the compute thread has yet to take. Each need gets a new deque, so that a round can
        # tell whether the need that it serves has been replaced.
        self._expected: deque[int] = deque()
        self._arrived: dict[int, int] = {}  # The slot of each block that has been gathered and not yet taken.
        self._free = deque(range(SLOTS))
        self._fetched: deque[tuple[int, int]] = deque()  # The blocks that wait for their gather, with slots.
        self._in_request = self._in_round = self._parked = self._closing = False
        self._error: Failure | None = None
        parallel_state.barrier()
        self._thread = threading.Thread(target=self._communicate, name="communication", daemon=True)
        self._thread.start()

    def around_block(self, block: int, forward: Method) -> Method:
        def gathered(*args: Any, **kwargs: Any) -> Any:
            self._backend.stalled.start()
            slot = self._take(block)
            try:
                return self._backend.run(block, slot, lambda: forward(*args, **kwargs))
            finally:
                with self._changed:
                    self._free.append(slot)
                    self._changed.notify_all()

        return gathered

    def around_model(self, name: str, forward: Method) -> Method:
        def one_pass(*args: Any, **kwargs: Any) -> Any:
            self._seen = {}
            self.hold()
            try:
                output = forward(*args, **kwargs)
            finally:
                with self._changed:
                    self._expect(())
            seen = tuple(block for block in self._seen if self._owners[block] == name)
            if seen and not (name in self._learned and is_subsequence(seen, self._orders[name])):
                self._orders[name] = seen
                self._learned.add(name)
            return output

        return one_pass

    def around_other(self, method: Method) -> Method:
        """Wrap a method of a model that is not gathered, so that the other ranks do not wait for it."""

        def ungathered(*args: Any, **kwargs: Any) -> Any:
            self.finish()
            return method(*args, **kwargs)

        return ungathered

    def around_split(self, forward: Method) -> Method:
        """Wrap a DiT that is split but not gathered. Other rank groups get a round at each call."""

        def after_a_round(*args: Any, **kwargs: Any) -> Any:
            self._hold_anew()
            return forward(*args, **kwargs)

        return after_a_round

    def hold(self) -> None:
        """Call before this thread may issue collectives of its own."""
        if self._layout.splits_requests and not self._in_request:
            self._parallel_state.lockstep.any(False)  # A rank that has failed by now would never ask.
            self._hold_anew()

    def finish(self) -> None:
        with self._changed:
            self._expect(())
            self._in_request = False

    def close(self) -> None:
        """Stop the communication thread. It returns once every rank has closed."""
        self._closing = True
        self.finish()
        self._thread.join()

    def _take(self, block: int) -> int:
        """Wait until a block has been gathered, asking for it if necessary, and return its slot."""
        self._seen[block] = None
        self._parallel_state.lockstep.count_wait()
        with self._changed:
            if block not in self._expected:
                order = self._orders[self._owners[block]]
                self.misses += block != order[0]
                self._expect(order[order.index(block) :] if block in order else (block,))
                self._in_request = True
            while self._expected[0] != block:
                if (skipped := self._arrived.pop(self._expected.popleft(), None)) is not None:
                    self._free.append(skipped)
                    self._changed.notify_all()
            self._park(lambda: block in self._arrived)
            return self._arrived.pop(self._expected.popleft())

    def _hold_anew(self) -> None:
        self._parallel_state.lockstep.count_wait()
        with self._changed:
            self._expect(NO_BLOCKS)
            self._in_request = True
            self._park(lambda: not self._asked)

    def _park(self, until: Callable[[], bool]) -> None:
        self._parked = True
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._error or (until() and self._may_compute()))
        self._parked = False
        if self._error:
            raise self._error

    def _may_compute(self) -> bool:
        """Whether the communication thread will launch nothing more, if it is held."""
        if not self._layout.splits_requests or not self._in_round:
            return True
        return len(self._arrived) >= _GATHERED_AHEAD or not (self._fetched or self._free)

    def _may_gather(self) -> bool:
        is_held = self._layout.splits_requests and self._in_request
        return not is_held or (self._parked and len(self._arrived) < _GATHERED_AHEAD)

    def _expect(self, need: Need) -> None:
        self._free += self._arrived.values()
        self._asked, self._expected, self._arrived = need, deque(need), {}
        self._changed.notify_all()

    def _communicate(self) -> None:
        try:
            round_number = 0
            while self._round(round_number):
                round_number += 1
        except Exception as error:
            log.exception("Gathering failed")
            reason = Reason.DEVICE_OUT_OF_MEMORY if is_out_of_memory(error) else Reason.RANK_DIED
            message = f"Rank {self._parallel_state.rank} cannot gather: {describe(error)}"
            failure = error if isinstance(error, Failure) else Failure(reason, message)
            self._parallel_state.on_failure(failure)  # This rank may be idle, while the others wait for it.
            with self._changed:
                self._error = failure
                self._changed.notify_all()

    def _round(self, round_number: int) -> bool:
        """Exchange needs with the other ranks and gather the blocks. Returns False once all are closing."""
        with self._changed:
            self._changed.wait_for(lambda: self._asked or not self._in_request)
            need, mine = self._asked, self._expected
        rows = self._parallel_state.all_gather_ints(
            [self._closing, len(need), *need] + [0] * (len(self._owners) - len(need))
        )
        asked = [tuple(blocks[:count]) for _, count, *blocks in rows]
        needs = [common_need([asked[rank] for rank in group]) for group in self._layout.rank_groups]
        blocks, served = schedule(needs, self._owners, round_number)
        with self._changed:
            self._in_round = bool(blocks)
            if served[self._layout.rank_group_of(self._parallel_state.rank)] and mine is self._expected:
                self._asked = ()
                self._changed.notify_all()
            else:
                mine = deque()
            if not any(needs):
                self._changed.wait_for(lambda: self._asked, _IDLE_SECONDS)
        self._deliver(deque(blocks), mine)
        return not all(closing for closing, *_ in rows)

    def _deliver(self, blocks: deque[int], to: deque[int]) -> None:
        """Fetch each block as soon as it has a slot, and gather it as soon as that is allowed."""

        def is_unwanted() -> bool:  # After a step cache's skip, say. Another rank group might still want it.
            return self._layout.data == 1 and to is not self._expected

        def can_gather() -> bool:
            return bool(self._fetched) and self._may_gather()

        while blocks or self._fetched:
            with self._changed:
                self._changed.wait_for(lambda: is_unwanted() or can_gather() or (blocks and self._free))
                if is_unwanted():
                    break
                if not (gathers := can_gather()):
                    self._fetched.append((blocks.popleft(), self._free.popleft()))
                block, slot = self._fetched[0 if gathers else -1]
            if gathers:
                self._gather(block, slot, to)
            else:
                self._backend.fetch(block, slot)
        with self._changed:
            self._free += (slot for _, slot in self._fetched)
            self._fetched.clear()
            self._in_round = False
            self._changed.notify_all()

    def _gather(self, block: int, slot: int, to: deque[int]) -> None:
        self._backend.gather(block, slot)
        with self._changed:
            self._fetched.popleft()
            if to is self._expected and block in to:
                self._arrived[block] = slot
            else:
                self._free.append(slot)
            self._changed.notify_all()
