"""Starts the rank, keeps the report, and queues jobs for it. All of its state lives on the event loop."""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Finding, Report, Stage
from diffusion_api.spec import WorkerSpec
from diffusion_worker.runtime.messages import Abilities, Cancel, Done, Job, Ready, RequestError, Step
from diffusion_worker.serving.arguments import check_defaults
from diffusion_worker.serving.metrics import Metrics
from diffusion_worker.serving.ranks import Rank
from diffusion_worker.weights import sources

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Ticket:
    job: Job
    outcome: asyncio.Future[Any]
    started: float = 0


class Supervisor:
    def __init__(self, spec: WorkerSpec, folders: sources.Folders, termination_log: Path | None) -> None:
        self.spec = spec
        self.report = Report(stage=Stage.STARTING, fallback_reasons=[])
        self.abilities: Abilities | None = None
        self.draining = False
        self.failed = asyncio.Event()
        self.metrics = Metrics(
            lambda: self.report, lambda: len(self._waiting), lambda: int(bool(self._running))
        )
        self._folders, self._termination_log = folders, termination_log
        self._rank: Rank | None = None
        self._waiting: deque[_Ticket] = deque()
        self._running: _Ticket | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._last_seconds = 1.0

    @property
    def ready(self) -> bool:
        return self.abilities is not None and not self.draining and not self.failed.is_set()

    def start(self) -> None:
        self._rank = Rank(0, self._receive)
        self._rank.send(self.spec)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._fetch, args=(loop,), daemon=True).start()

    def stop(self) -> None:
        rank, self._rank = self._rank, None
        if rank:
            rank.kill()

    def fail(self, failure: Failure) -> None:
        self._receive(self.report.model_copy(update={"error": Finding.of(failure)}))

    def serving(self) -> Abilities:
        """What the pipeline can do; or the refusal of a worker that cannot take a request."""
        if self.abilities is None or self.failed.is_set():
            raise RequestError(
                503, f"The worker is not serving: its stage is {self.report.stage}.", code="NotReady"
            )
        return self.abilities

    def retry_after(self) -> int:
        """Seconds until the queue is likely to have room."""
        return max(1, math.ceil(self._last_seconds))

    async def run(self, job: Job) -> Any:
        """The job's pixels. Cancelling this takes the job out of the queue, or stops it at its next step."""
        self.serving()
        if self._running and len(self._waiting) >= self.spec.serving.queue_size:
            message = "The queue is full. Try again after Retry-After seconds."
            raise RequestError(429, message, code="QueueFull")
        ticket = _Ticket(job, asyncio.get_running_loop().create_future())
        self._waiting.append(ticket)
        self._dispatch()
        try:
            return await ticket.outcome
        except asyncio.CancelledError:
            if ticket is self._running and self._rank:
                self._rank.send(Cancel())
            elif ticket in self._waiting:
                self._waiting.remove(ticket)
            raise

    def _dispatch(self) -> None:
        while self._rank and not self._running and self._waiting:
            ticket = self._waiting.popleft()
            if not ticket.outcome.done():
                self._running, ticket.started = ticket, time.monotonic()
                self._rank.send(ticket.job)
        self._expect_progress()

    def _expect_progress(self, progressed: bool = False) -> None:
        if self._watchdog and (progressed or not self._running):
            self._watchdog.cancel()
            self._watchdog = None
        if self._running and not self._watchdog:
            seconds = self.spec.serving.stall_timeout_seconds
            stuck = Failure(Reason.ENGINE_STUCK, f"Rank 0 made no step for {seconds} seconds.")
            self._watchdog = asyncio.get_running_loop().call_later(seconds, self.fail, stuck)

    def _fetch(self, loop: asyncio.AbstractEventLoop) -> None:
        told = None

        def progress(percent: int) -> None:
            nonlocal told
            if percent != told:
                told = percent
                report = Report(stage=Stage.FETCHING, percent=percent, fallback_reasons=[])
                loop.call_soon_threadsafe(self._receive, report)

        outcome: object
        try:
            if any(uri.startswith("hf://") for uri in self.spec.model.uris):
                progress(0)
            outcome = sources.resolve(self.spec.model, self._folders, progress)
        except Exception as error:
            outcome = (
                error if isinstance(error, Failure) else Failure(Reason.MODEL_NOT_FOUND, describe(error))
            )
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._receive, outcome)

    def _receive(self, message: object) -> None:
        if self.failed.is_set():
            return
        match message:
            case Step(seconds):
                if seconds is not None:
                    self.metrics.step_seconds.observe(seconds)
                self._expect_progress(progressed=True)
            case Done(outcome, report):
                self.report = report
                self._finish(outcome)
            case sources.Sources() if self._rank:
                self._rank.send(message)
            case Ready(report, abilities):
                self._open(report, abilities)
            case Report():
                self._publish(message)
            case Failure() if self._rank:  # Without one, we ended it ourselves.
                self.fail(message)

    def _open(self, report: Report, abilities: Abilities) -> None:
        try:
            check_defaults(self.spec.serving, abilities)
        except Failure as failure:
            self.fail(failure)
        else:
            self.abilities = abilities
            self._publish(report)

    def _finish(self, outcome: Any) -> None:
        ticket, self._running = self._running, None
        self._expect_progress()
        if ticket and not ticket.outcome.done():
            self._last_seconds = time.monotonic() - ticket.started
            self.metrics.pipeline_seconds.observe(self._last_seconds)
            settle = (
                ticket.outcome.set_exception if isinstance(outcome, Exception) else ticket.outcome.set_result
            )
            settle(outcome)
        self._dispatch()

    def _publish(self, report: Report) -> None:
        if report.stage != self.report.stage:
            log.info("Stage: %s", report.stage)
        self.report = report
        # Written at every stage, so that even a container that is killed leaves word of how far it got.
        if self._termination_log:
            with suppress(OSError):
                self._termination_log.write_bytes(report.termination_message())
        if error := report.error:
            self.failed.set()
            for ticket in (self._running, *self._waiting):
                if ticket and not ticket.outcome.done():
                    ticket.outcome.set_exception(RequestError(503, error.message, code=error.reason))
