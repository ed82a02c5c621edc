"""Decides which request runs next, and on which rank group. It only keeps state, and does no I/O.

A rank group is the ranks that run a request together. `RankLayout` says which those are.

Requests run in the order of their arrival, with two exceptions. A *cold* request, whose model must first be
loaded or woken, lets the others pass. And a request for a model that is on the device goes first, which saves
a switch, for as long as that delays the oldest request by little.
"""

import itertools
import math
import time
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from diffusion_api.http.errors import CANCELLED_STATUS
from diffusion_api.rank_layout import RankLayout
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.supervisor.loaded_model import LoadedModel
from diffusion_worker.supervisor.progress import RequestProgress

_LONGEST_RETRY_AFTER = 120  # OpenAI's client gives up at once if it is asked to wait for more seconds.
# To save a switch, no more than this many requests pass another one, and for no longer than this.
MOST_OVERTAKES, LONGEST_DELAY_SECONDS = 8, 30


class Place(NamedTuple):
    """Where a request stands in line."""

    model: LoadedModel
    is_promised: bool = False  # It has waited for the model's first load, so it is not turned away now.


class RequestState(Enum):
    """Where a request stands. It starts as WAITING, and ends in one of the last three states."""

    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()
    FAILED = auto()
    CANCELLED = auto()


@dataclass(eq=False)
class Request:
    """One generation, from the time that it is queued until its ranks have answered."""

    params: RequestParams
    place: Place
    progress: RequestProgress = field(default_factory=RequestProgress)
    warnings: list[str] = field(default_factory=list)  # For its client. The ranks' own are added to them.
    log_id: str | None = None  # Its X-Request-Id, which may come from the client.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # Unique, which `log_id` need not be.
    state: RequestState = RequestState.WAITING
    rank_group: int | None = None  # Set when it starts to run.
    outcomes: list[Any] = field(default_factory=list)  # One for each rank that has answered.
    was_cold: bool = False
    overtakes: int = 0  # How many later requests have started before it.
    overtaken_at: float = math.inf  # When the first of them did.

    @property
    def model(self) -> LoadedModel:
        return self.place.model

    @property
    def is_cold(self) -> bool:
        return not self.model.is_warm

    @property
    def error(self) -> RequestError | None:
        """The error of the rank that failed.

        The other ranks of its rank group say only that they were stopped.
        """
        errors = [outcome for outcome in self.outcomes if isinstance(outcome, RequestError)]
        return min(errors, key=lambda error: error.status == CANCELLED_STATUS, default=None)

    @property
    def pixels(self) -> Any:
        """The result of a request that has finished. Only one of its ranks sends it."""
        return next(outcome for outcome in self.outcomes if outcome is not None)


class Scheduler:
    """One queue for all rank groups. Each runs up to `lanes` requests at a time, all for one model.

    Cold requests have as many places again as the others, so a model that is loading takes none of theirs.
    """

    def __init__(self, layout: RankLayout, queue_size: int, lanes: int = 1) -> None:
        self.waiting: deque[Request] = deque()
        # The requests that hold a lane, by id. A cancelled one holds it until its ranks have stopped.
        self.running: dict[str, Request] = {}
        # The requests that cannot even be checked before a member's first load: since when, and its name.
        self.parked: dict[RequestProgress, tuple[float, str]] = {}
        self._last_model: LoadedModel | None = None
        self.last_seconds = 1.0  # How long the latest request ran that was not cancelled.
        self._layout, self._queue_size = layout, queue_size
        self.capacity = layout.data * lanes

    @property
    def cold(self) -> int:
        return len(self.parked) + sum(request.is_cold for request in self.waiting)

    def has_requests_for(self, model: LoadedModel) -> bool:
        return any(request.model is model for request in (*self.running.values(), *self.waiting))

    def has_room(self, reserved: int = 0, is_cold: bool = False) -> bool:
        """Whether the queue has a place for a request, besides `reserved` ones on their way to it."""
        places, cold = self.capacity + self._queue_size, self.cold
        total = len(self.running) + len(self.waiting) + len(self.parked)
        return (cold if is_cold else total - cold) + reserved < places and total < 2 * places

    def require_room(self, reserved: int = 0, place: Place | None = None) -> None:
        """Raise a 429 unless `has_room`."""
        if not (place and place.is_promised) and not self.has_room(
            reserved, bool(place and not place.model.is_warm)
        ):
            raise _queue_full()

    def park(self, progress: RequestProgress, name: str, is_promised: bool = False) -> None:
        if not (is_promised or self.has_room(is_cold=True)):
            raise _queue_full()
        progress.started_at = progress.advanced_at = progress.ended_at = None  # It may have begun once.
        self.parked[progress] = time.monotonic(), name

    def add(self, request: Request) -> Request:
        """Queue a request, or raise a 429 if it would have to wait and the queue is full."""
        self.require_room(place=request.place)
        self.waiting.append(request)
        request.progress.queued_at = time.monotonic()
        return request

    def schedule(self) -> list[Request]:
        """Give waiting requests to the least busy rank groups. Returns those to start."""
        started = []
        for request in self.waiting:
            request.was_cold |= request.is_cold
        while len(self.running) < self.capacity and (chosen := self._choose()):
            self._start(chosen)
            started.append(chosen)
        return started

    def _choose(self) -> Request | None:
        warm = [request for request in self.waiting if not request.is_cold]
        if not warm:
            return None
        chosen = oldest = warm[0]
        delay = max(0, time.monotonic() - oldest.overtaken_at) + self.last_seconds
        if not oldest.was_cold and oldest.overtakes < MOST_OVERTAKES and delay <= LONGEST_DELAY_SECONDS:
            chosen = min(
                warm, key=lambda each: (each.model is not self._last_model, each.model.tier != "device")
            )
        # The rank would keep another model's request waiting, on a lane that could be of use.
        return None if self.running and chosen.model is not self._last_model else chosen

    def _start(self, request: Request) -> None:
        now = time.monotonic()
        for passed in itertools.takewhile(lambda each: each is not request, self.waiting):
            passed.overtakes, passed.overtaken_at = passed.overtakes + 1, min(passed.overtaken_at, now)
        self.waiting.remove(request)
        request.state, request.rank_group = RequestState.RUNNING, min(range(self._layout.data), key=self.load)
        request.progress.started_at = now
        self.running[request.id] = request
        request.model.counts.requests += 1
        request.model.counts.switches += self._last_model not in (None, request.model)
        self._last_model = request.model

    def load(self, rank_group: int) -> int:
        """How many requests a rank group is running."""
        return sum(request.rank_group == rank_group for request in self.running.values())

    def record_progress(self, request_id: str, fraction: float) -> None:
        request = self.running[request_id]
        request.progress.fraction = max(request.progress.fraction, fraction)
        for other in self.running.values():  # A request that waits for another lane's turn is not stuck.
            if other.rank_group == request.rank_group:
                other.progress.advanced_at = time.monotonic()

    def record_warnings(self, request_id: str, warnings: Iterable[str]) -> None:
        """Each rank of a rank group sends the same warnings, so repeats are dropped."""
        known = self.running[request_id].warnings
        known += [text for text in warnings if text not in known]

    def record_outcome(self, request_id: str, outcome: Any) -> Request | None:
        """Take one rank's answer. Returns the request if that was the last, which frees its lane."""
        request = self.running[request_id]
        request.outcomes.append(outcome)
        if len(request.outcomes) < self._layout.rank_group_size:
            return None
        del self.running[request_id]
        request.progress.ended_at = time.monotonic()
        if request.state is RequestState.RUNNING:
            request.state = RequestState.FAILED if request.error else RequestState.FINISHED
            self.last_seconds = request.progress.running_seconds or 0
        if request.state is RequestState.FINISHED:
            request.progress.fraction = 1
        return request

    def cancel(self, request: Request) -> bool:
        """Returns whether the request was running, in which case its ranks must be told to stop."""
        was = request.state
        if was is RequestState.WAITING:
            self.waiting.remove(request)
        if was in (RequestState.WAITING, RequestState.RUNNING):
            request.state = RequestState.CANCELLED
        return was is RequestState.RUNNING

    def retry_after(self) -> int:
        """Seconds until the queue is likely to have room."""
        return min(max(1, math.ceil(self.last_seconds / self.capacity)), _LONGEST_RETRY_AFTER)


def _queue_full() -> RequestError:
    return RequestError(429, "The queue is full. Try again after Retry-After seconds.", code="QueueFull")
