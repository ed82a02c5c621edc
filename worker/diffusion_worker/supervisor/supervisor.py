"""The supervisor: the part of a worker that starts the ranks and watches over them.

It imports no torch and runs in another process than the ranks, so it can answer probes while a rank hangs.
All of its state lives on the event loop. It has what belongs to the pod, and each `Model` has the rest.
"""

import asyncio
import logging
import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from diffusion_api import logs
from diffusion_api.live_config import ModelEntry
from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import Finding, Report, Stage, Tier
from diffusion_worker.compat.optional_imports import installed_packages, optional_packages
from diffusion_worker.config import WorkerConfig
from diffusion_worker.host.read_ahead import ReadAhead
from diffusion_worker.protocol import (
    ModelReady,
    ModelReport,
    PinningState,
    RankSetup,
    RankStarted,
    RequestOutput,
    RestartRanks,
    StepStarted,
    TierChanged,
)
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources import model_files
from diffusion_worker.sources.base import Folders
from diffusion_worker.supervisor import compile_cache, reports
from diffusion_worker.supervisor.dispatcher import Dispatcher
from diffusion_worker.supervisor.loaded_model import LoadedModel, unavailable
from diffusion_worker.supervisor.loader import Loader
from diffusion_worker.supervisor.metrics import Metrics
from diffusion_worker.supervisor.model import Model
from diffusion_worker.supervisor.progress import RequestProgress
from diffusion_worker.supervisor.rank_process import RankProcess
from diffusion_worker.supervisor.reporter import Reporter
from diffusion_worker.supervisor.scheduler import Place, Request, Scheduler
from diffusion_worker.supervisor.suspects import Suspect, Suspects
from diffusion_worker.supervisor.wanted import Wanted
from diffusion_worker.supervisor.watchdogs import Watchdogs

log = logging.getLogger(__name__)
_PINNING_SECONDS = 120  # The time limit for pinning one block, which normally takes about a second.
# A device says this when a kernel's arguments were wrong. The same request would end any other worker too.
_FAULT_OF_A_KERNEL = re.compile("device-side assert|illegal memory access")


def _ended_the_worker(error: Finding) -> RequestError:
    """A 500, unlike the 503 of the worker's other requests, is not retried by clients or by the gateway."""
    if error.reason == Reason.RANK_OUT_OF_STEP:
        message = (
            f"{error.message} The worker restarts. The request may be too large for its GPUs, so do not send "
            "it again unchanged."
        )
        return RequestError(500, message, code=error.reason)
    message = (
        "The device failed while it ran this request, and the worker restarts. The request's size, length or "
        "extra_params may reach past one of the model's tables, so do not send it again unchanged."
    )
    return RequestError(500, message, code=Reason.DEVICE_LOST.value)


def _lost_with_the_ranks(error: Finding) -> RequestError:
    """The cause may name paths and tell how to change the resource, so only the report has it."""
    return RequestError(503, "The worker has failed. Try again after Retry-After seconds.", code=error.reason)


class Supervisor:
    """Starts the ranks, has them load the models, passes requests to them, and keeps the worker's report.

    `config` is that of a lone resource, or of a pool's pods. A pool gets its members through `serve`.

    If a rank fails, dies or stops making progress, the supervisor sets `failed`, and the worker ends. A pool
    gets a new rank instead, if one of its members may be at fault.
    """

    def __init__(
        self,
        name: str,
        config: WorkerConfig,
        folders: Folders,
        termination_log: Path | None = None,
        *,
        entry: ModelEntry | None = None,
        is_pool: bool = False,
        strikes_file: Path | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self.name, self.config, self._memory_limit = name, config, memory_limit
        self.is_starting, self.draining = True, False
        self.failed = asyncio.Event()
        # Wakes its waiters when there may be room, or a model has changed. It is never left set.
        self.load_changed = asyncio.Event()
        self.active_at = time.monotonic()  # When the worker last began to serve, or ran a request.
        self.live_error: Finding | None = None  # What is wrong with the live config as a whole.
        parallel, serving = config.parallel, config.serving
        self._scheduler = scheduler = Scheduler(
            parallel.layout, serving.queue_size, serving.max_concurrent_requests
        )
        self.models: dict[str, Model] = {}
        self.metrics = Metrics(
            lambda: self.report,
            lambda: len(scheduler.waiting) + len(scheduler.parked),
            lambda: len(scheduler.running),
            self.models,
            is_pool,
        )
        self._dispatcher = Dispatcher(scheduler, self._on_busy, self.metrics.pipeline_seconds.observe)
        self._folders, self._reporter = folders, Reporter(termination_log)
        self._loader, self._suspects = Loader(self, scheduler, folders), Suspects(strikes_file)
        self._ranks: list[RankProcess] = []
        self._restart: RestartRanks | None = None
        self._rendezvous: tempfile.TemporaryDirectory[str] | None = None
        self._watchdogs = Watchdogs(lambda failure: self._lose_ranks(Finding.of(failure)))
        self._created_at, self._read_ahead = time.monotonic(), ReadAhead()
        # The ranks import these during the download. A lone resource's start again if its files need more.
        self._packages = installed_packages() if is_pool else optional_packages((), config.quantization)
        self.lone = None if is_pool else self._add(name, Wanted(config, entry), self._reporter)

    @property
    def report(self) -> Report:
        if self.lone:
            report = self.lone.report
        else:
            members = [model.summary() for _, model in sorted(self.models.items())]
            report = self._reporter.report.model_copy(update={"members": members})
        return report.model_copy(update={"live_error": self.live_error}) if self.live_error else report

    @property
    def ready(self) -> bool:
        return not (self.is_starting or self.draining or self.failed.is_set())

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    @property
    def requests(self) -> list[RequestProgress]:
        """Those that run or wait."""
        scheduler = self._scheduler
        return [
            *(each.progress for each in (*scheduler.running.values(), *scheduler.waiting)),
            *scheduler.parked,
        ]

    @property
    def cold_requests(self) -> int:
        """How many wait for their model to be loaded or woken."""
        return self._scheduler.cold

    @property
    def tiers(self) -> dict[str, Tier] | None:
        """The members for which a request would be run or kept now."""
        if self.lone:
            return None
        keeps_cold = self._scheduler.has_room(is_cold=True)
        tiers = {name: model.tier for name, model in self.models.items() if not model.has_failed}
        return {name: tier for name, tier in tiers.items() if keeps_cold or tier != "disk"}

    @property
    def max_body_bytes(self) -> int:
        """The highest limit of any model, since a body must be read to learn which model it names."""
        configs = [model.config for model in self.models.values() if model.config] or [self.config]
        return max(config.serving.limits.max_body_bytes for config in configs)

    def announce_load(self) -> None:
        self.load_changed.set()
        self.load_changed.clear()

    def serve(self, wanted: Mapping[str, Wanted]) -> None:
        """Take up a live config. A lone resource ignores the entries of others, and the lack of its own."""
        for name, model in list(self.models.items()):
            if name in wanted:
                model.want(wanted[name])
            elif not self.lone:
                log.info("Removing a member", extra=logs.fields(model=name))
                self.models.pop(name).remove()
        for name in wanted if not self.lone else ():
            if name not in self.models:
                log.info("Adding a member", extra=logs.fields(model=name))
                self._add(name, wanted[name], None)
        self.advance()

    def start_ranks(self) -> None:
        """Call it ahead of `start`, so that the ranks import their libraries while the server does."""
        if not self._ranks:
            self._launch(None)

    def start(self) -> None:
        message = "The worker's container ended while it was loading or running this model."
        self._pause_the_guilty(
            list(self._loader.models.values()), Finding.of(Failure(Reason.RANK_DIED, message))
        )
        self._loader.may_fetch = True
        self.start_ranks()
        self.advance()

    def stop(self) -> None:
        self._read_ahead.stop()
        self._loader.may_fetch = self._loader.may_load = False
        self._stop_ranks()
        self._suspects.note(())

    def fail(self, failure: Failure) -> None:
        self._end(self._reporter.report.model_copy(update={"error": Finding.of(failure)}))

    def advance(self) -> None:
        """Begin whatever a change has made possible."""
        if not self.failed.is_set():
            self._dispatcher.start_next()
            self._loader.advance()
        self.announce_load()

    # Requests

    def require_serving(self) -> None:
        """Raise a 503 if the worker cannot take a request. A pool keeps those that come while it starts."""
        if (self.lone and self.is_starting) or self.failed.is_set():
            message = f"The worker is not serving: its stage is {self._reporter.report.stage}."
            raise RequestError(503, message, code="NotReady")

    def require_room(self, reserved: int, place: Place | None = None) -> None:
        self._scheduler.require_room(reserved, place)

    def retry_after(self) -> int:
        return self._scheduler.retry_after()

    @contextmanager
    def parked(self, model: Model, progress: RequestProgress, is_promised: bool) -> Iterator[None]:
        """Count a request that waits for a member's first load, and have that load go first."""
        self._scheduler.park(progress, model.name, is_promised)
        try:
            self.advance()
            yield
        finally:
            del self._scheduler.parked[progress]

    async def run(
        self,
        params: RequestParams,
        progress: RequestProgress | None = None,
        warnings: list[str] | None = None,
        log_id: str | None = None,
        place: Place | None = None,
    ) -> Any:
        """Run a request, and return its pixels. Cancelling this takes it out of the queue, or stops it.

        It keeps `progress` up to date, and adds the ranks' warnings to `warnings`. Ranks log with `log_id`.
        A lone resource needs no `place`.
        """
        self.require_serving()
        if not place:
            assert self.lone and self.lone.version
            place = Place(self.lone.version.loaded)
        if place.model.failure:
            raise unavailable(place.model.name, place.model.failure)
        request = Request(
            params, place, progress or RequestProgress(), [] if warnings is None else warnings, log_id
        )
        try:
            return await self._dispatcher.run(request, on_queued=self._loader.advance)
        finally:
            self.advance()

    # What the loader asks for

    def send(self, message: object) -> None:
        for rank in self._ranks:
            rank.send(message)

    def inspect(self, model: LoadedModel, files: model_files.ModelFiles) -> frozenset[str]:
        """Also begins to read a lone resource's weights, while the ranks are still importing."""
        packages = optional_packages(files.folders, model.config.quantization)
        if self.lone and not model.config.host_store:  # With a store, the checkpoint may never be read.
            self._read_ahead.start(model_files.weight_paths(model.config.model, files))
        return packages

    def require_packages(self, packages: frozenset[str]) -> None:
        if self.lone and packages != self._packages and self._ranks:
            self._packages = packages
            self._launch(None)

    def on_move(self, model: LoadedModel) -> None:
        model.advanced_at = time.monotonic()
        self._watch_move(model)
        self._suspects.note(self._under_way())

    def on_ready(self, model: LoadedModel, report: Report) -> None:
        self._suspects.acquit((model, "loading"))
        self._suspects.note(self._under_way())
        try:
            if owner := self.models.get(model.name):
                owner.on_ready(model)
        except Failure as failure:
            self._loader.fail(model, Finding.of(failure))
            return
        model.advisor.observe(report)
        model.reporter.publish(report)
        if self.lone:
            self._begin_serving(report)
        else:
            log.info("A member is ready", extra=logs.fields(model=model.name, **reports.summary(report)))

    def on_failure(self, model: LoadedModel, report: Report) -> None:
        assert report.error
        if self.lone:
            self._end(report)
            return
        self._dispatcher.fail_waiting(model, partial(unavailable, model.name, report.error))
        if owner := self.models.get(model.name):
            owner.on_failure(model, report, self._suspects.pause_for(model))
        self.announce_load()

    def _add(self, name: str, wanted: Wanted, reporter: Reporter | None) -> Model:
        model = self.models[name] = Model(name, wanted, self._loader, self._folders, self.advance, reporter)
        return model

    # The ranks

    def _launch(self, restart: RestartRanks | None) -> None:
        """Start all ranks, in place of any that are running."""
        self._stop_ranks()
        self._restart, parallel, rendezvous = restart, self.config.parallel, ""
        if parallel.ranks > 1:
            self._rendezvous = tempfile.TemporaryDirectory(prefix="diffusion-ranks-")
            rendezvous = f"{self._rendezvous.name}/store"
        setup = RankSetup(
            self.config.accelerator,
            parallel,
            self.config.serving.max_concurrent_requests,
            self.config.measures_memory,
            not self.lone,
            rendezvous,
            restart,
            self._packages,
            compile_cache.folder_for(self.config, self._folders.cache),
            self._memory_limit,
            self._folders.cache,
        )
        self._ranks = [RankProcess(n, setup, self._receive) for n in range(parallel.ranks)]
        self._dispatcher.rank_groups = [
            [self._ranks[n] for n in group] for group in parallel.layout.rank_groups
        ]
        self._loader.forget_ranks()
        # A pool waits for RankStarted, so that no member is blamed for a rank that cannot start.
        self._loader.may_load = bool(self.lone)
        self.advance()

    def _stop_ranks(self) -> bool:
        """Returns whether all have exited."""
        ranks, self._ranks = self._ranks, []
        exited = [rank.kill() for rank in ranks]
        self._watchdogs.clear()
        if self._rendezvous:
            self._rendezvous.cleanup()
        return all(exited)

    def _on_busy(self, rank_group: int, busy: bool) -> None:
        running = {each.model for each in self._scheduler.running.values() if each.rank_group == rank_group}
        for model in running:
            model.advisor.mark(rank_group, True)
        self.active_at = time.monotonic()
        self.announce_load()
        seconds = self.config.serving.stall_timeout_seconds
        first = self.config.parallel.layout.rank_groups[rank_group][0]
        others = " It may be waiting for another rank." if len(self._ranks) > 1 else ""
        stuck = Failure(Reason.ENGINE_STUCK, f"Rank {first} made no step for {seconds} seconds.{others}")
        self._watchdogs.set(rank_group, stuck if busy else None, seconds)
        self._suspects.note(self._under_way())

    def _watch_move(self, model: LoadedModel) -> None:
        """A lone resource's load has no time limit here, because the operator watches its start."""
        seconds = self.config.serving.stall_timeout_seconds
        stuck = Failure(Reason.ENGINE_STUCK, f"Loading {model.name} made no progress for {seconds} seconds.")
        self._watchdogs.set(model, stuck if model in self._loader.moving and not self.lone else None, seconds)

    def _excuse_moves(self, began: float) -> None:
        """A load may have to wait for a long request or read, which `began` then, but not for many."""
        for model in self._loader.moving:
            if began < model.advanced_at + self.config.serving.stall_timeout_seconds:
                self._watch_move(model)

    def _receive(self, rank: RankProcess, message: object) -> None:
        # A rank that is no longer in the list is one that the supervisor has killed.
        if self.failed.is_set() or rank not in self._ranks:
            return
        rank_group = self.config.parallel.layout.rank_group_of(rank.index)
        match message:
            case StepStarted(request_id, seconds, progress):
                self._scheduler.record_progress(request_id, progress)
                if seconds is not None:
                    self.metrics.step_seconds.observe(seconds)
                self._excuse_moves(self._scheduler.running[request_id].progress.started_at or 0)
                self._on_busy(rank_group, True)
            case PinningState(under_way):
                limit = min(_PINNING_SECONDS, self.config.serving.stall_timeout_seconds)
                stuck = Failure(Reason.PINNING_STUCK, f"Rank {rank.index} has waited for {limit} seconds.")
                self._watchdogs.set(rank, stuck if under_way else None, limit)
            case RequestOutput():
                self._take_output(rank, rank_group, message)
            case ModelReport() | ModelReady() | TierChanged():
                if model := self._loader.models.get(message.model):
                    self._take_news(rank, model, message)
            case RankStarted(report) if not self.lone:
                self._loader.may_load = True
                if self.is_starting:
                    self._reporter.publish(report := report.model_copy(update={"stage": Stage.SERVING}))
                    self._begin_serving(report)
            case Report(error=Finding() as error):
                self._blame_requests(rank, error)
                self._lose_ranks(error, message)
            case RestartRanks():
                error = Finding.of(Failure(Reason.RANK_DIED, "The ranks are starting again."))
                self._dispatcher.fail_running(partial(_lost_with_the_ranks, error))
                self._launch(message)
            case Failure():
                self._lose_ranks(Finding.of(message))
        if not isinstance(message, StepStarted | PinningState):
            self.advance()

    def _take_output(self, rank: RankProcess, rank_group: int, output: RequestOutput) -> None:
        request = self._scheduler.running[output.request_id]
        model = request.model
        self._scheduler.record_warnings(request.id, output.warnings)
        if not model.failure:
            merged = model.merged(rank.index, output.report)
            model.advisor.mark(rank_group, self._scheduler.load(rank_group) > 1)
            model.advisor.observe(merged, queued=bool(self._scheduler.waiting))
            model.reporter.update(merged.model_copy(update={"advice": model.advisor.advice}))
        if not isinstance(output.outcome, RequestError):
            self._suspects.acquit((model, "running"))
        self._dispatcher.receive(request.id, output.outcome)

    def _take_news(
        self, rank: RankProcess, model: LoadedModel, news: ModelReport | ModelReady | TierChanged
    ) -> None:
        if isinstance(news, TierChanged):
            self._loader.on_tier(model, news.tier)
        elif error := news.report.error:
            if self.lone:
                self._blame_requests(rank, error)
            self._loader.fail(model, error, news.report)
        elif isinstance(news, ModelReport):
            self._loader.on_report(model, model.merged(rank.index, news.report))
            self._excuse_moves(self._loader.moving.get(model, math.inf))
        elif (merged := model.merged(rank.index, news.report)).stage == Stage.SERVING:
            self._loader.on_ready(model, merged, news.capabilities)

    def _begin_serving(self, report: Report) -> None:
        self.is_starting, self.active_at = False, time.monotonic()
        self._read_ahead.stop()
        seconds = round(time.monotonic() - self._created_at, 3)
        self.metrics.load_seconds.set(seconds)
        log.info("Ready", extra=logs.fields(load_seconds=seconds, **reports.summary(report)))

    # Failures

    def _blame_requests(self, rank: RankProcess, error: Finding) -> None:
        """Fail what the rank was running, if that would be likely to end another worker too."""
        if error.reason == Reason.RANK_OUT_OF_STEP or _FAULT_OF_A_KERNEL.search(error.message):
            rank_group = self.config.parallel.layout.rank_group_of(rank.index)
            self._dispatcher.fail_all(partial(_ended_the_worker, error), rank_group)

    def _under_way(self) -> set[Suspect]:
        running: set[Suspect] = {(each.model, "running") for each in self._scheduler.running.values()}
        return running | {(model, "loading") for model in self._loader.moving}

    def _lose_ranks(self, error: Finding, last_report: Report | None = None) -> None:
        suspects = self._under_way()
        self._suspects.blame(suspects)
        # A rank that is stuck in the driver keeps its device memory, so only a new container can go on.
        if self.lone or not suspects or not self._stop_ranks():
            report = last_report if self.lone and last_report else self._reporter.report
            self._end(report.model_copy(update={"error": error}))
            return
        names = ", ".join(sorted(f"{activity} {model.name}" for model, activity in suspects))
        log.error(
            "Starting a new rank. The last one ended while %s. %s: %s", names, error.reason, error.message
        )
        self.metrics.rank_restarts.inc()
        self._dispatcher.fail_running(partial(_lost_with_the_ranks, error))
        self._loader.forget_ranks()
        self._pause_the_guilty([model for model, _ in suspects], error)
        self._launch(self._restart)

    def _pause_the_guilty(self, models: list[LoadedModel], error: Finding) -> None:
        for model in filter(self._suspects.pause_for, models):
            self._loader.fail(model, error)

    def _end(self, report: Report) -> None:
        assert report.error
        if not self.failed.is_set():
            self._reporter.publish(report)
            self.failed.set()
            self._loader.may_fetch = self._loader.may_load = False
            self._dispatcher.fail_all(partial(_lost_with_the_ranks, report.error))
            self.announce_load()
