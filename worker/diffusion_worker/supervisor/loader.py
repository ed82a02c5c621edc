"""Decides which model is fetched, loaded or woken next, and when the ranks may forget one."""

import logging
import time
from functools import partial
from typing import Protocol

from diffusion_api import logs
from diffusion_api.reasons import Failure
from diffusion_api.report import Finding, Report, Stage, Tier
from diffusion_worker.protocol import DropModel, LoadModel, WakeModel
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.supervisor.fetching import start_fetch
from diffusion_worker.supervisor.loaded_model import LoadedModel
from diffusion_worker.supervisor.scheduler import Scheduler

log = logging.getLogger(__name__)
_DOWNLOADS = 2  # At one time, besides those that requests wait for. More would only end later together.


class Pod(Protocol):
    """What the loader needs of the supervisor."""

    def send(self, message: object) -> None: ...

    def inspect(self, model: LoadedModel, files: ModelFiles) -> frozenset[str]:
        """The optional packages that the files need. This runs on a thread."""

    def require_packages(self, packages: frozenset[str]) -> None: ...

    def on_move(self, model: LoadedModel) -> None:
        """The model's load or wake has begun, advanced or ended."""

    def on_ready(self, model: LoadedModel, report: Report) -> None: ...

    def on_failure(self, model: LoadedModel, report: Report) -> None: ...


class Loader:
    """The ranks get one load at a time, so that a model that requests wait for can go next.

    A wake takes seconds where a load may take minutes, so one wake goes beside that load.
    """

    def __init__(self, pod: Pod, scheduler: Scheduler, folders: Folders) -> None:
        self._pod, self._scheduler, self._folders = pod, scheduler, folders
        self.models: dict[str, LoadedModel] = {}  # By key.
        self.moving: dict[
            LoadedModel, float
        ] = {}  # Those that the ranks are loading or waking, and since when.
        self.may_fetch = self.may_load = False
        self._fetching: set[LoadedModel] = set()

    def add(self, model: LoadedModel) -> None:
        self.models[model.key] = model

    def advance(self) -> None:
        """Begin whatever can begin now."""
        for model in [each for each in self.models.values() if each.is_retired and not each.users]:
            if not self._scheduler.has_requests_for(model):
                self._drop(model)
        awaited = self._awaited()
        others = [model for model in self.models.values() if not (model.is_loaded or model.is_retired)]
        for model in (*awaited, *others):
            if self._should_fetch(model, model in awaited):
                self._fetch(model)
        # Another load could evict a model that has just come for a request, before that has begun.
        is_owed = any(each.was_cold and not each.is_cold for each in self._scheduler.waiting)
        if self.may_load and not is_owed:
            for model in (*awaited, *others):
                if model.files and all(model.is_loaded != each.is_loaded for each in self.moving):
                    self._move(model)

    def forget_ranks(self) -> None:
        """The ranks have been replaced, so every model must be loaded again."""
        self.may_load = False
        for model in self.models.values():
            model.forget_ranks()
            self._end_move(model)

    def on_report(self, model: LoadedModel, report: Report) -> None:
        if not model.learnt:  # A model that has served keeps its stage while new ranks load it.
            model.reporter.publish(report)
        if model in self.moving:
            self._pod.on_move(model)

    def on_ready(self, model: LoadedModel, report: Report, capabilities: PipelineCapabilities) -> None:
        model.is_loaded, model.learnt = True, capabilities
        model.tier = "host" if model.tier == "disk" else model.tier
        model.counts.loads += 1
        model.counts.load_seconds += self._end_move(model)
        self._pod.on_ready(model, report)

    def on_tier(self, model: LoadedModel, tier: Tier) -> None:
        model.tier = tier
        if model in self.moving and model.is_warm:
            model.counts.wakes += 1
            model.counts.wake_seconds += self._end_move(model)

    def fail(self, model: LoadedModel, error: Finding, report: Report | None = None) -> None:
        """Give a model up. `report` is the ranks' last, if they have sent one."""
        if model.key in self.models:
            model.failure = error
            self._drop(model)
            self._pod.on_failure(model, (report or model.reporter.report).model_copy(update={"error": error}))

    def _awaited(self) -> list[LoadedModel]:
        """The models that requests wait for, from the longest wait on."""
        scheduler = self._scheduler
        new = {each.name: each for each in self.models.values() if not (each.learnt or each.is_retired)}
        waits = [(each.progress.queued_at or 0, each.model) for each in scheduler.waiting if each.is_cold]
        waits += [(since, new[name]) for since, name in scheduler.parked.values() if name in new]
        return [model for _, model in sorted(waits, key=lambda wait: wait[0]) if model.key in self.models]

    def _should_fetch(self, model: LoadedModel, is_awaited: bool) -> bool:
        if not self.may_fetch or model.files or model in self._fetching:
            return False
        downloads = sum(each.is_downloaded for each in self._fetching)
        return is_awaited or not model.is_downloaded or downloads < _DOWNLOADS

    def _fetch(self, model: LoadedModel) -> None:
        def on_report(report: Report) -> None:
            if model.key in self.models:
                model.reporter.publish(report)

        def on_unpinned() -> None:
            model.reporter.unpinned_links = True
            on_report(model.reporter.report)

        def on_fetched(files: ModelFiles, packages: frozenset[str]) -> None:
            self._end_fetch(model)
            model.files = files
            model.reporter.clock.enter(Stage.STARTING)  # Until it is planned, it only waits for the ranks.
            self._pod.require_packages(packages)
            self.advance()

        def on_failure(failure: Failure) -> None:
            self._end_fetch(model)
            self.fail(model, Finding.of(failure))
            self.advance()

        self._fetching.add(model)
        inspect = partial(self._pod.inspect, model)
        start_fetch(
            model.config, self._folders, model.lease, inspect, on_report, on_unpinned, on_fetched, on_failure
        )

    def _end_fetch(self, model: LoadedModel) -> None:
        self._fetching.remove(model)
        self._free_files(model)

    def _free_files(self, model: LoadedModel) -> None:
        """Let the cache prune the files of a model that has gone."""
        if model.key not in self.models and model not in self._fetching:
            model.lease.end_soon()

    def _move(self, model: LoadedModel) -> None:
        assert model.files
        self.moving[model] = time.monotonic()
        self._pod.on_move(model)
        if model.is_loaded:
            log.info("Reading a model from the disk again", extra=logs.fields(model=model.name))
            self._pod.send(WakeModel(model.key))
        else:
            self._pod.send(LoadModel(model.key, model.config, model.files))

    def _end_move(self, model: LoadedModel) -> float:
        """Returns the seconds that it took."""
        if (began := self.moving.pop(model, None)) is None:
            return 0
        self._pod.on_move(model)
        return time.monotonic() - began

    def _drop(self, model: LoadedModel) -> None:
        del self.models[model.key]
        if model.is_loaded or model in self.moving:
            self._pod.send(DropModel(model.key))
        model.forget_ranks()
        self._end_move(model)
        self._free_files(model)
