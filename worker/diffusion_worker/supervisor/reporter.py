"""Keeps the worker's report, and writes its changes to the log and to the termination message."""

import logging
import time
from contextlib import suppress
from pathlib import Path

import psutil

from diffusion_api import logs
from diffusion_api.report import Report, Stage
from diffusion_worker.supervisor import reports

log = logging.getLogger(__name__)


class Reporter:
    """It adds to each report how long the stages of the start have taken, and what the fetch found."""

    def __init__(self, termination_log: Path | None = None, model: str | None = None) -> None:
        """`model` is the name of a pool's member, if the report is that member's and not the worker's."""
        self.report = Report(stage=Stage.STARTING, fallback_reasons=[])
        self.clock = StageClock(time.time() if model else psutil.Process().create_time())
        self.unpinned_links: bool | None = None
        self._termination_log, self._fields = termination_log, {"model": model} if model else {}

    def update(self, report: Report) -> None:
        """Keep a report whose stage has not changed."""
        added = {"stage_seconds": self.clock.seconds, "unpinned_links": self.unpinned_links}
        self.report = report.model_copy(update=added)

    def publish(self, report: Report) -> None:
        if report.stage != self.report.stage:
            log.info("Stage: %s", report.stage, extra=logs.fields(**self._fields))
        if report.backend and not self.report.backend:  # A worker may well be killed before it is ready.
            log.info("Planned", extra=logs.fields(**self._fields, **reports.summary(report)))
        self.clock.enter(report.stage)
        self.update(report)
        # Written at every stage, so that even a container that is killed shows how far it got.
        if self._termination_log:
            with suppress(OSError):
                self._termination_log.write_bytes(self.report.termination_message())


class StageClock:
    """The first stage is Starting, from the time `began`. A repeated stage adds to its time."""

    def __init__(self, began: float) -> None:
        self.seconds: dict[str, float] = {}
        self._stage: str = Stage.STARTING.value
        self._since = time.monotonic() - max(0, time.time() - began)

    def enter(self, stage: str) -> None:
        if self._stage != Stage.SERVING:
            now = time.monotonic()
            total = round(self.seconds.get(self._stage, 0) + now - self._since, 3)
            self.seconds = self.seconds | {self._stage: total}
            self._stage, self._since = str(stage), now
