"""The models of one rank: it loads them on a thread of its own, runs their requests, and drops them.

A model that fails is reported and forgotten, and the others go on. Only a lost device ends the rank.

The host tier may wait for a turn while it evicts a model. So no thread calls it while it holds one.
"""

import contextvars
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from diffusion_api import logs
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Finding, Report, Stage, Tier
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.lora.cache import HOST_CACHE
from diffusion_worker.offload.device_tier import DeviceTier
from diffusion_worker.platforms.base import Platform
from diffusion_worker.protocol import (
    DropModel,
    LoadModel,
    ModelReady,
    ModelReport,
    RankSetup,
    RequestOutput,
    RestartRanks,
    RunRequest,
    StepStarted,
    TierChanged,
    WakeModel,
    WeightFile,
    WeightFiles,
)
from diffusion_worker.rank.assembly import failing_as
from diffusion_worker.rank.commons import Commons
from diffusion_worker.rank.reporting import Reporter, StepReporter, silence_libraries
from diffusion_worker.rank.startup import RankWorker
from diffusion_worker.request_error import RequestError
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.weights.host.tier import HostModel, HostTier

log = logging.getLogger(__name__)


class _Dropped(BaseException):
    """Stops the load of a model that has been dropped. No attempt may mistake it for a failure."""


@dataclass(eq=False)
class _Model:
    """One model, from its `LoadModel` on."""

    key: str
    report: Report  # The latest without an error.
    worker: RankWorker | None = None
    host: HostModel | None = None  # Only a pool's rank has a host tier.
    is_on_disk: bool = False
    tier: Tier | None = None  # What the supervisor was last told. None until the model is ready.
    is_dropped: bool = False
    # torch keeps the settings that loading has made, such as the compiler's, in this.
    context: contextvars.Context = field(default_factory=contextvars.Context)


class Models:
    """Acts on the supervisor's messages. `run` blocks its thread, and `handle` does not."""

    def __init__(
        self, setup: RankSetup, platform: Platform, ranks: ParallelState, reporter: Reporter, undo: ExitStack
    ) -> None:
        self._setup, self._platform, self._ranks, self._reporter = setup, platform, ranks, reporter
        tier = DeviceTier(platform, reporter.pinning, undo) if setup.is_shared else None
        self._commons = Commons(platform, undo, tier)
        HOST_CACHE.memory_limit = setup.memory_limit
        host = HostTier(platform, reporter.pinning, setup.memory_limit, platform.device.type == "cpu")
        self._host = host if setup.is_shared else None
        self._announcing = threading.Lock()
        self._models: dict[str, _Model] = {}
        self._waiting: set[str] = set()  # The requests that wait for their turn.
        undo.callback(self._close_all)
        self._loader = undo.enter_context(ThreadPoolExecutor(1, "loader", platform.enter_thread))
        self._waker = undo.enter_context(ThreadPoolExecutor(1, "waker", platform.enter_thread))

    def handle(self, message: LoadModel | WakeModel | DropModel) -> None:
        if isinstance(message, LoadModel):
            model = self._models[message.model] = _Model(message.model, self._reporter.report)
            self._in_background(self._loader, partial(model.context.run, self._load, model, message))
        elif not (found := self._models.get(message.model)):
            return  # It has failed meanwhile.
        elif isinstance(message, DropModel):
            self._drop(found)
        else:
            self._in_background(self._waker, partial(self._wake, found))

    def run(self, request: RunRequest, cancelled: threading.Event, lane: int) -> None:
        """Answer a request. Raises if the rank cannot go on."""
        if (model := self._models.get(request.model)) and model.tier:
            output = model.context.copy().run(self._answer, model, request, cancelled, lane)
        else:
            output = RequestOutput(request.request_id, _gone(), self._reporter.report)
        self._reporter.send(output)

    # Requests

    def _answer(
        self, model: _Model, request: RunRequest, cancelled: threading.Event, lane: int
    ) -> RequestOutput:
        with self._announcing:
            self._waiting.add(request.request_id)
        try:
            with logs.context(request_id=request.log_id), self._warm(model), self._commons.turns.take(model):
                self._stop_waiting(request)
                if model.is_dropped or not (worker := model.worker):
                    return RequestOutput(request.request_id, _gone(), model.report)
                outcome = self._commons.on_lane(
                    lane, partial(self._outcome, worker, request, cancelled, lane)
                )
                warnings = tuple(worker.lanes.runners[lane].warnings)
                return RequestOutput(request.request_id, outcome, worker.report(), warnings)
        except Failure as failure:
            if failure.reason is Reason.DEVICE_LOST:
                raise
            self._fail(model, failure)
            return RequestOutput(request.request_id, _gone(failure.reason.value), model.report)
        finally:
            self._stop_waiting(request)

    def _stop_waiting(self, request: RunRequest) -> None:
        with self._announcing:  # No sign of progress may follow the request's output.
            self._waiting.discard(request.request_id)

    def _outcome(
        self, worker: RankWorker, request: RunRequest, cancelled: threading.Event, lane: int
    ) -> object:
        runner = worker.lanes.runners[lane]
        steps = StepReporter(self._reporter.send, self._ranks, request.request_id, cancelled, runner.progress)
        runner.on_step, runner.on_part = steps, steps.report_part
        outcome: object
        self._ranks.lockstep.begin_request()
        try:
            with self._ranks.lockstep.watching():
                outcome = runner.run(request.params)
            outcome = outcome if self._ranks.leads_rank_group else None
        except RequestError as error:
            outcome = error
        steps.end()
        return outcome

    def _show_progress(self, model: _Model) -> None:
        """Show that a load or wake is not stuck, and so neither are the requests that wait for it."""
        self._reporter.send(ModelReport(model.key, model.report))
        with self._announcing:
            for request_id in self._waiting:
                self._reporter.send(StepStarted(request_id, None))

    # Loading

    def _load(self, model: _Model, message: LoadModel) -> None:
        if model.is_dropped:
            return
        self._reporter.send(_checkpoint_files(message.files))
        config = message.config.as_member() if self._setup.is_shared else message.config
        notify, watchdog = partial(self._notify, model), self._reporter.pinning
        on_progress = partial(self._show_progress, model)
        if self._host:
            model.host = self._host.add(model.key, partial(self._leave_for_disk, model), on_progress)
        model.worker = worker = RankWorker(
            config, self._platform, notify, self._ranks, watchdog, self._commons, model.host
        )
        worker.on_progress, worker.on_moved = on_progress, partial(self._announce_tier, model)
        worker.proving_compiler = self._reporter.proving_compiler
        try:
            with self._warm(model), self._commons.turns.take(model):
                worker.start(
                    message.files, self._setup.restart, self._reporter.proving_codec, self._setup.cache
                )
                silence_libraries()
                model.report, self._reporter.is_serving = worker.report(), True
                self._announce_tier(model, always=True)
                self._reporter.send(ModelReady(model.key, model.report, worker.capabilities))
        except _Dropped:
            pass
        except Exception as error:
            failure = self._reporter.failure_of(error, Reason.LOAD_FAILED)
            if self._setup.is_shared:  # The supervisor blames the load that is under way.
                self._require_device()
            self._fail(model, failure)

    def _notify(self, model: _Model, message: Report | RestartRanks) -> None:
        if model.is_dropped:
            raise _Dropped
        if isinstance(message, RestartRanks):
            self._reporter.send_failure(message)
        elif message.error:
            self._reporter.send_failure(ModelReport(model.key, message))
        else:
            if message.stage == Stage.WARMING_UP and model.report.stage != Stage.WARMING_UP:
                assert model.worker
                self._reporter.send(WeightFiles(model.worker.runner.watch.store_files))
                silence_libraries()
            model.report = message
            self._show_progress(model)

    def _require_device(self) -> None:
        try:
            self._platform.check()
        except RuntimeError as lost:
            raise Failure(Reason.DEVICE_LOST, f"{self._platform.device_name}: {describe(lost)}") from None

    # Tiers

    @contextmanager
    def _warm(self, model: _Model) -> Iterator[None]:
        """Keep the model in host memory. It first comes back from the disk, if it is there."""
        with ExitStack() as held:
            if model.host and not model.is_dropped:
                with failing_as(Reason.LOAD_FAILED):
                    held.enter_context(model.host.in_use())
                model.is_on_disk = False
                self._announce_tier(model)
            yield

    def _wake(self, model: _Model) -> None:
        if not model.tier:
            return  # It is still loading, and its tier will be announced.
        try:
            with self._warm(model):
                self._announce_tier(model, always=True)
        except Failure as failure:
            self._fail(model, failure)

    def _leave_for_disk(self, model: _Model) -> None:
        """Most models have left the device long before. They need no turn, so no request delays the load."""
        model.is_on_disk = True
        if (worker := model.worker) and worker.is_on_device:
            with self._commons.turns.take(object()):
                worker.leave_device()
        self._announce_tier(model)

    def _announce_tier(self, model: _Model, always: bool = False) -> None:
        """Tell the supervisor where a model is. Unless `always`, only if it is ready and has moved."""
        with self._announcing:
            if model.is_dropped or not (worker := model.worker):
                return
            tier: Tier = "disk" if model.is_on_disk else "device" if worker.is_on_device else "host"
            if always or model.tier not in (None, tier):
                model.tier = tier
                self._reporter.send(TierChanged(model.key, tier))

    # Leaving

    def _fail(self, model: _Model, failure: Failure) -> None:
        report = model.report.model_copy(update={"error": Finding.of(failure)})
        self._reporter.send_failure(ModelReport(model.key, report))
        self._drop(model)

    def _drop(self, model: _Model) -> None:
        model.is_dropped = True
        if self._models.pop(model.key, None):
            self._in_background(self._loader, partial(self._close, model))

    def _close(self, model: _Model) -> None:
        with self._commons.turns.take(object()):  # Another owner than its requests', so none of them runs.
            if model.worker:
                model.worker.close()
            model.worker = None
        if model.host:
            model.host.close()
        gc.collect()
        self._platform.release_cached()

    def _close_all(self) -> None:
        for model in list(self._models.values()):
            self._close(model)

    def _in_background(self, thread: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        def reporting_errors() -> None:
            try:
                work()
            except Exception as error:
                self._reporter.fail(error)

        with suppress(RuntimeError):  # The rank is ending.
            thread.submit(reporting_errors)


def _gone(code: str = "NotReady") -> RequestError:
    return RequestError(503, "The worker no longer has this model. Try again.", code=code)


def _checkpoint_files(files: ModelFiles) -> WeightFiles:
    """The model's and the LoRAs' files as they are now. Planning reports any that cannot be read."""
    found = []
    with suppress(OSError):
        patterns = ("*.safetensors", "*/*.safetensors", "*/*/*.safetensors")
        folders = [files.root, *(linked.path for linked in files.linked.values())]
        paths = [path for folder in folders for pattern in patterns for path in folder.glob(pattern)]
        for path in (*paths, *(lora.path for lora in files.loras)):
            with suppress(OSError):
                found.append(WeightFile.at(path))
    return WeightFiles(tuple(found))
