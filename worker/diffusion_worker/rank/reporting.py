"""What a rank tells the supervisor of its progress, so that a hang is noticed, and of its failure."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from diffusion_api.http.errors import CANCELLED_STATUS
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Finding, Report, Stage
from diffusion_worker.protocol import KernelState, PinningState, StepStarted
from diffusion_worker.request_error import RequestError

if TYPE_CHECKING:  # A rank reports before it has imported torch.
    from diffusion_worker.distributed.parallel_state import ParallelState
    from diffusion_worker.pipelines.progress import Progress

log = logging.getLogger("diffusion_worker.rank")
Send = Callable[[object], None]


class StepReporter:
    """Reports each step of one request to the supervisor, and stops the request if it is cancelled.

    A rank group's ranks vote on whether to stop before each step, so that all stop at the same point.
    """

    def __init__(
        self,
        send: Send,
        parallel_state: "ParallelState",
        request_id: str,
        cancelled: threading.Event,
        progress: "Progress",
    ) -> None:
        self._send, self._parallel_state, self._progress = send, parallel_state, progress
        self._request_id, self._cancelled = request_id, cancelled
        self._last_step_time: float | None = None

    def __call__(self) -> None:
        if self._parallel_state.lockstep.any(self._cancelled.is_set()):
            raise RequestError(CANCELLED_STATUS, "The request was cancelled.")
        now = time.perf_counter()
        if self._parallel_state.leads_rank_group:
            seconds = self._last_step_time and now - self._last_step_time
            self._send(StepStarted(self._request_id, seconds, self._progress.fraction))
        self._last_step_time = now

    def report_part(self) -> None:
        """Show that a long decode is not stuck. This is no step, so it has no time and no vote."""
        if self._parallel_state.leads_rank_group:
            self._send(StepStarted(self._request_id, None, self._progress.fraction))

    def end(self) -> None:
        """Cast the last vote. If this rank failed early, that stops the others at their next step."""
        self._parallel_state.lockstep.end_request()


class Reporter:
    """Sends the messages that concern the whole rank. Any thread may use it."""

    def __init__(self, send: Send, index: int = 0) -> None:
        self.send, self._index = send, index
        self.report = Report(stage=Stage.STARTING, fallback_reasons=[])  # The rank's, with no model's fields.
        self.has_peers = False  # Whether the pod has other ranks.
        self.is_serving = False  # Whether any model has become ready.
        self._pinning, self._pinning_lock = 0, threading.Lock()  # How many threads are pinning memory.

    def fail(self, error: Exception) -> None:
        """Tell the supervisor of the error that ends this rank."""
        failure = self.failure_of(error, Reason.RANK_DIED if self.is_serving else Reason.LOAD_FAILED)
        with suppress(OSError):  # The supervisor has gone.
            self.send_failure(self.report.model_copy(update={"error": Finding.of(failure)}))

    def failure_of(self, error: Exception, otherwise: Reason) -> Failure:
        """The error with a reason. Its traceback is logged, unless it is a Failure that says it all."""
        if not isinstance(error, Failure) or error.__cause__:
            log.error("Rank %d failed", self._index, exc_info=error)
        if isinstance(error, Failure):
            return error
        return Failure(otherwise, f"Rank {self._index}: {describe(error)}")

    def send_failure(self, message: object) -> None:
        """Send it once the supervisor has had time to notice whether another rank has been killed.

        When a rank is killed, the collectives of the others fail too. The supervisor reports the first
        failure that it learns of, and that should name the killed rank.
        """
        time.sleep(1 if self.has_peers else 0)
        self.send(message)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Have the supervisor time a call that pins memory. Several threads may do that at once."""
        self._count_pinning(1)
        try:
            yield
        finally:
            self._count_pinning(-1)

    @contextmanager
    def proving_codec(self) -> Iterator[None]:
        """Have the supervisor start new ranks with plain blocks, should this process die meanwhile."""
        self.send(KernelState(is_on_trial=True))
        try:
            yield
        finally:
            self.send(KernelState(is_on_trial=False))

    @contextmanager
    def proving_compiler(self) -> Iterator[None]:
        """Have the supervisor start new ranks that do not compile, should this process die meanwhile."""
        self.send(KernelState(is_on_trial=True, are_compiled=True))
        try:
            yield
        finally:
            self.send(KernelState(is_on_trial=False))

    def _count_pinning(self, change: int) -> None:
        with self._pinning_lock:
            self._pinning += change
            self.send(PinningState(self._pinning > 0))


def silence_libraries() -> None:
    """Turn off the libraries' warnings, because they quote the prompts that they truncate.

    Such a prompt is either a user's, or the one that is used to measure the memory budget.
    """
    for name in ("diffusers", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
