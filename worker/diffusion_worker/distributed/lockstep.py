"""Keeps the ranks of a rank group in step, and finds out when one has left the others behind.

The ranks vote on whatever they could decide differently. A rank that has ended a request, perhaps with an
error, casts a *last vote*, which stops the others at their next one. While the worker starts, each call of
the pipeline has a last vote, so that all ranks learn if one has run out of memory.

But if a rank fails alone within a step, the others wait in a collective that it will never join. Nothing can
call them back from there, so their processes must end.

Counting tells the two cases apart, with no guess at how long a step takes. Each rank counts the collectives
that it has entered. One that fails writes its count and the cause to a file, which a thread of each other
rank watches. A rank that gets past that count in the same call of the pipeline is out of step. The host may
run ahead of a GPU, and so get as far as a vote. So each vote compares the counts too, and no output is sent
if they differ.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch

from diffusion_api.http.errors import CANCELLED_STATUS
from diffusion_api.reasons import Failure, Reason
from diffusion_worker.compat import torch_compat
from diffusion_worker.platforms.errors import is_out_of_memory
from diffusion_worker.request_error import RequestError

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 1  # A rank whose failure ends it anyway gets this long to report that itself.
_OUT_OF_MEMORY = "its device ran out of memory"


class _State(IntEnum):
    """How a rank stands as it votes."""

    RUNNING = 0
    ENDED = 1
    OUT_OF_MEMORY = 2


class _Stop(NamedTuple):
    """Where a rank has failed, and why."""

    request: int
    call: int
    collectives: int
    cause: str


class Lockstep:
    """One rank's part in that. This class suits a rank that runs its requests alone."""

    # Called in place of a failure if the ranks are out of step because one has run out of memory.
    _restart: Callable[[], None] | None = None

    def any(self, yes: bool) -> bool:
        """Whether any rank of the rank group passes True. Like every vote, it raises if one has ended."""
        return any(self._vote(yes))

    def all_have(self, text: str) -> bool:
        """Whether all ranks of the rank group pass the same text."""
        return len(set(self._vote(int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])))) == 1

    def count_wait(self) -> None:
        """Call before waiting for the other ranks in any other way than by a collective."""

    def begin_request(self) -> None:
        """Call before each request."""

    def end_request(self) -> None:
        """Call after each request that leaves the rank able to go on."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The context for a request, and for each call of the pipeline. It tells the others of a failure."""
        yield

    @contextmanager
    def restarting(self, restart: Callable[[], None]) -> Iterator[None]:
        """The context for a trial. `restart` asks for new ranks, should one run out of memory alone."""
        outer, self._restart = self._restart, restart
        try:
            yield
        finally:
            self._restart = outer

    def _vote(self, value: int) -> list[int]:
        return [value]


class GroupLockstep(Lockstep):
    """`members` are the ranks of the rank group. They vote over `votes`, and compute over `groups`.

    The names of their files begin with `rendezvous`. `on_failure` is told if they are out of step.
    """

    def __init__(
        self,
        rank: int,
        members: range,
        votes: Any,
        groups: Sequence[Any],
        rendezvous: str,
        on_failure: Callable[[Failure], None],
    ) -> None:
        self._rank, self._members, self._votes, self._groups = rank, members, votes, groups
        self._files = {member: Path(f"{rendezvous}.stop-{member}") for member in members}
        self._on_failure = on_failure
        self._waits = 0
        self._position = (0, 0)  # The requests that have begun, and the calls of the last that have ended.
        self._was_stopped = False  # By another rank's last vote, so this one must cast none.
        threading.Thread(target=self._watch, name="lockstep", daemon=True).start()

    def count_wait(self) -> None:
        self._waits += 1

    def begin_request(self) -> None:
        self._position = (self._position[0] + 1, 0)

    def end_request(self) -> None:
        self._last_vote(_State.ENDED)

    @contextmanager
    def watching(self) -> Iterator[None]:
        request = self._position[0]
        try:
            yield
        except Exception as error:
            self._announce(error)
            if not request and is_out_of_memory(error):
                self._last_vote(_State.OUT_OF_MEMORY)
            raise
        else:
            if not request:
                self._stop_unless(self._last_vote(_State.ENDED), _State.ENDED)
        finally:
            self._position = (request, self._position[1] + 1)

    def _vote(self, value: int) -> list[int]:
        values, state = self._exchange(value, _State.RUNNING)
        self._was_stopped = state is not _State.RUNNING
        self._stop_unless(state, _State.RUNNING)
        return values

    def _last_vote(self, own: _State) -> _State:
        was_stopped, self._was_stopped = self._was_stopped, False
        return own if was_stopped else self._exchange(0, own)[1]

    def _stop_unless(self, state: _State, expected: _State) -> None:
        if state is _State.OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("Another rank has run out of device memory.")
        if state is not expected:  # The client gets that rank's own error.
            raise RequestError(CANCELLED_STATUS, "Another rank has ended the request.")

    def _exchange(self, value: int, own: _State) -> tuple[list[int], _State]:
        """Every rank's value, and the worst of their states."""
        rows = torch.empty(3 * len(self._members), dtype=torch.int64)
        torch_compat.all_gather(rows, torch.tensor([value, int(own), self._collectives()]), self._votes)
        values, states, counts = rows.view(-1, 3).T.tolist()
        if min(counts) != max(counts):
            behind = self._members[counts.index(min(counts))]
            stop = self._stop_of(behind)
            is_current = stop is not None and stop.collectives == min(counts)
            raise self._give_up(behind, stop.cause if stop and is_current else "it left out a collective")
        return values, _State(max(states))

    def _collectives(self) -> int:
        return self._waits + sum(map(torch_compat.collectives_entered, self._groups))

    def _announce(self, error: Exception) -> None:
        stop, own = _Stop(*self._position, self._collectives(), _cause(error)), self._files[self._rank]
        if (last := self._stop_of(self._rank)) and last.request == stop.request > 0:
            # The request's own error follows that of its call, which is nearer to the cause.
            stop = stop._replace(cause=last.cause) if last.collectives == stop.collectives else stop
        with suppress(OSError):  # The supervisor's time limit still holds.
            (draft := own.with_name(f"{own.name}.new")).write_text(json.dumps(stop))
            draft.replace(own)

    def _stop_of(self, member: int) -> _Stop | None:
        try:
            return _Stop(*json.loads(self._files[member].read_text()))
        except OSError:
            return None

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            # The count comes first. Read later, it could belong to a later call than the position.
            collectives, position = self._collectives(), self._position
            for member in (member for member in self._members if member != self._rank):
                stop = self._stop_of(member)
                if stop and position <= (stop.request, stop.call) and collectives > stop.collectives:
                    time.sleep(_GRACE_SECONDS)
                    self._give_up(member, stop.cause)
                    return

    def _give_up(self, rank: int, cause: str) -> Failure:
        """Have the supervisor end all ranks."""
        message = f"Rank {rank} stopped within a step, and the rest of its rank group went on: {cause}."
        failure = Failure(Reason.RANK_OUT_OF_STEP, message)
        if self._restart and cause == _OUT_OF_MEMORY:
            self._restart()
        else:
            self._on_failure(failure)
        return failure


def _cause(error: Exception) -> str:
    """The error's own text may quote the prompt, so it stays out of the status."""
    if is_out_of_memory(error):
        return _OUT_OF_MEMORY
    return f"it failed with {error.reason.value if isinstance(error, Failure) else type(error).__name__}"
