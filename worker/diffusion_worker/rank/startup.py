"""Starts a pipeline on one rank.

Start-up has these steps. The report shows them as the stages Planning, Loading and WarmingUp.

1. Plan: read the checkpoint's configs and headers, and decide where each weight may live.
2. Load: build the models, apply the spec's features, and enable offload.
3. Warm up: run the pipeline, to prove that it works and to learn what requests it takes.
4. Fit the device limit, if there is one: measure the largest request, and choose the resident blocks.
5. Finalize: move those blocks to the device, pin the others, and order the ring as the blocks have run.

If an earlier start has kept its measurements (`measurements.py`), step 4 runs no request. Steps 4 and 5 then
come before the warm-up, which so finds the weights pinned or resident.

Blocks are compressed as they are pinned or stored. `compression.py` says whether they are.
`compilation.py` says whether, and when, they are compiled.

Steps 2 to 5 are one attempt. If an attempt fails, all that it did is undone, and `attempts.py` says whether
another can do better.

Beside other models, all of this happens within a turn, and gives way where it can: see `turns.py`. The
pipeline is warmed up and measured with the others off the device, so it is placed as it would be alone.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import Finding, Report, Stage
from diffusion_worker import turns
from diffusion_worker.acceleration import step_cache
from diffusion_worker.acceleration.shared_passes.separate import Separate
from diffusion_worker.acceleration.step_cache import CacheUnsupported
from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.hooks import transaction
from diffusion_worker.lora.survey import survey
from diffusion_worker.offload.device_tier import SwappablePool
from diffusion_worker.offload.interleaver import Interleaver
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.pipelines import dtypes
from diffusion_worker.pipelines.pipeline_info import PipelineInfo, inspect_pipeline
from diffusion_worker.planner import auto, planning
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.platforms.base import Platform
from diffusion_worker.protocol import RestartRanks
from diffusion_worker.rank import measurement_keys
from diffusion_worker.rank.assembly import Assembler, failing_as
from diffusion_worker.rank.attempts import Attempt, Attempts, NoHeadroom
from diffusion_worker.rank.commons import Commons
from diffusion_worker.rank.compilation import Compilation, Guard
from diffusion_worker.rank.compression import Compression
from diffusion_worker.rank.fitting.device_limit import DeviceLimit
from diffusion_worker.rank.fitting.fit import Fit, explain, refusal
from diffusion_worker.rank.fitting.kept_trials import KeptTrials, subject_of
from diffusion_worker.rank.fitting.lost_trials import LostTrials
from diffusion_worker.rank.fitting.memory_profiler import MemoryProfiler
from diffusion_worker.rank.fitting.trial import TrialRun, set_up_as_measured
from diffusion_worker.rank.kernels import Proving, QuantizedKernels
from diffusion_worker.rank.lanes import Lanes, keeping_random_state
from diffusion_worker.rank.measurements import MeasureAgain, Measurements
from diffusion_worker.rank.readings import with_readings
from diffusion_worker.rank.request_room import RequestRoom
from diffusion_worker.rank.runner import PipelineRunner
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.weights.host.pinning import Watchdog
from diffusion_worker.weights.host.tier import HostModel

log = logging.getLogger(__name__)


class RankWorker:
    """A pipeline on one device.

    `start` either ends ready to serve, or raises a Failure with everything undone.

    `notify` gets each new report, and `RestartRanks` when all ranks of the pod must start again. `commons` is
    what it shares with the rank's other models, and `host` its share of a pool's host tier.
    """

    _assembler: Assembler
    _compression: Compression
    _restart: RestartRanks
    _trials: KeptTrials

    def __init__(
        self,
        config: WorkerConfig,
        platform: Platform,
        notify: Callable[[Report | RestartRanks], None] = lambda _: None,
        parallel_state: ParallelState | None = None,
        watchdog: Watchdog = nullcontext,
        commons: Commons | None = None,
        host: HostModel | None = None,
    ) -> None:
        self._host = host
        self.on_progress: Callable[[], None] = lambda: None  # Called at each step of a warm-up.
        self.on_moved: Callable[[], None] = lambda: None  # Called when `is_on_device` may have changed.
        self.proving_compiler: Proving = nullcontext
        self._own_threads = ExitStack()
        self._commons = commons = commons or Commons(platform, self._own_threads, inline=True)
        self._config, self._platform, self._notify = config, platform, notify
        self._ranks = parallel_state or ParallelState()
        interleaver = Interleaver(
            config.serving.max_concurrent_requests, partial(keeping_random_state, platform)
        )
        self._pool = (
            SwappablePool(commons.tier, interleaver, lambda: self.on_moved())
            if commons.tier
            else DevicePool(platform, interleaver, watchdog)
        )
        self._report = Report(
            stage=Stage.STARTING, platform=platform.name, device=platform.device_name, fallback_reasons=[]
        )
        self._lanes: Lanes | None = None
        self._capabilities: PipelineCapabilities | None = None
        self._profiler: MemoryProfiler | None = None
        self._fit: Fit | None = None
        self._measurements = Measurements()
        self._undo = ExitStack()

    @property
    def lanes(self) -> Lanes:
        assert self._lanes, "no pipeline is loaded"
        return self._lanes

    @property
    def runner(self) -> PipelineRunner:
        """The first lane's."""
        return self.lanes.runners[0]

    @property
    def capabilities(self) -> PipelineCapabilities:
        assert self._capabilities, "no pipeline is warm"
        return self._capabilities

    @property
    def is_on_device(self) -> bool:
        return self._pool.holds_memory

    def start(
        self,
        files: ModelFiles,
        restart: RestartRanks | None = None,
        proving: Proving = nullcontext,
        cache: Path | None = None,
    ) -> None:
        """`restart` is set if an earlier set of ranks has failed to start. `cache` keeps measurements."""
        config, platform = self._config, self._platform
        self._restart = restart or RestartRanks()
        self._update(stage=Stage.PLANNING, revision=files.revision)
        with turns.giving_way():
            info = inspect_pipeline(files, config.model)
            self._note(sampling=info.sampling.summary)
            unavailable = survey(info).unavailable(config)
            plans = auto.candidates(info, config, platform)
            if cache and config.measures_memory:
                subject = measurement_keys.of_start(config, info, files, platform)
                self._measurements = Measurements(cache, subject, self._ranks, may_reuse=not restart)
        place = partial(self._place, info, files, plans, unavailable, proving)
        self._measurements.run(place, self._unload)

    def _place(
        self,
        info: PipelineInfo,
        files: ModelFiles,
        plans: Sequence[MemoryPlan],
        unavailable: Sequence[Failure],
        proving: Proving,
    ) -> None:
        """Make attempts until one succeeds."""
        config, platform, restart = self._config, self._platform, self._restart
        self._compression = Compression(config, platform, self._ranks, restart.why_plain, proving)
        limit = DeviceLimit.of(config, platform, self._ranks)
        self._tell_capacity(limit)
        self._profiler = MemoryProfiler(config, platform, self._ranks, limit) if limit else None
        kernels = QuantizedKernels(
            platform,
            restart.why_unfused,
            proving,
            lambda why: self._notify(replace(restart, why_unfused=why)),
        )
        self._assembler = Assembler(
            config, info, files, self._pool, self._ranks, self._commons, self._host, kernels
        )
        if limit:
            self._trials = KeptTrials(self._measurements, limit, platform, self._ranks)
        use_cache = config.cache.backend != "none" and not any(
            step_cache.unsupported_reasons(config.cache, info.dits)
        )
        attempts = Attempts(plans, info.known, use_cache, limit, retries_in_place=self._ranks.world_size == 1)
        attempt = attempts.first()
        while True:
            if restart.cause and attempt.plan.weight_plans:
                attempt = attempt.with_ordinary_loader(restart.cause)
            self._update(fallback_reasons=[], **attempt.plan.report_fields())
            self._fall_back([*attempt.plan.fallbacks, *unavailable])
            self._report_despite_policy(dtypes.slow_dtype_fallbacks(info.components, platform))
            self._fall_back(attempt.fallbacks)
            try:
                self._run_attempt(attempt, limit)
                break
            except Failure as failure:
                with self._doubting_measurements(failure):
                    if not self._gives_up_compression(attempt, failure):
                        attempt = attempts.after(attempt, failure)
                log.warning("This attempt at starting failed: %s", failure, exc_info=bool(failure.__cause__))
            self._free_memory()
        if kernels.fallbacks:  # torch's operators take more memory than the kernels that a record counts on.
            if self._measurements.is_reused:
                raise MeasureAgain
            self._measurements.discard()
            self._report_despite_policy(kernels.fallbacks)
        # The rank reports once more when it is ready. `_update` would announce that too early.
        reduced = [Finding.of(attempts.reduced_shape)] if attempts.reduced_shape else []
        self._note(stage=Stage.SERVING, fallback_reasons=[*self._report.fallback_reasons, *reduced])

    def report(self) -> Report:
        if not self._lanes:
            return self._report
        budget = self._profiler.report(self._fit.profile) if self._profiler and self._fit else None
        report = with_readings(self._report, self._lanes, self._assembler.store, self._host)
        return report.model_copy(update={"budget": budget})

    def leave_device(self) -> None:
        self._pool.vacate()

    def close(self) -> None:
        self._undo.close()
        self._own_threads.close()

    # One attempt

    def _run_attempt(self, attempt: Attempt, limit: DeviceLimit | None) -> None:
        earlier_fallbacks, self._fit = self._report.fallback_reasons, None
        try:
            with transaction() as self._undo:
                plan = self._compression.before_loading(attempt.plan, has_trial=bool(limit))
                attempt = replace(attempt, plan=plan, may_compress=bool(self._compression.names(plan)))
                if limit:
                    attempt = self._start_within(limit, attempt)
                else:
                    self._start_as_planned(attempt)
                self._note_compression(attempt.plan)
        except Failure:
            self._note(fallback_reasons=earlier_fallbacks)
            self._lanes = None
            raise
        finally:
            self._tell_capacity(limit)
        lendable = self._pool.evictable_bytes
        if self._config.chooses_offload:
            self._note(choice=explain(attempt.plan, limit, self._fit, lendable, attempt.passed_over))
        if limit and self._fit:
            self._open_to_larger_requests(self._fit, limit.usable - self._fit.need_of(attempt.plan), lendable)
        with failing_as(Reason.BACKEND_FAILED):
            self._compile(attempt.plan)
            if limit:  # The driver's context has grown by the compiled kernels.
                limit.enforce()
                self._tell_capacity(limit)
            self._pool.prepare(self.runner.room.reserved if self.runner.room else 0)

    @property
    def _compilation(self) -> Compilation:
        return Compilation(
            self._config,
            self._platform,
            self._ranks,
            self._commons,
            self.lanes,
            self.capabilities,
            self._measurements,
        )

    def _compile(self, plan: MemoryPlan) -> None:
        guard = Guard(
            self._restart.why_uncompiled,
            self.proving_compiler,
            lambda why: self._notify(replace(self._restart, why_uncompiled=why)),
        )
        with ExitStack() as on_failure:
            on_failure.push(self._undo)
            outcome = self._compilation.ahead_of_requests(plan, self._fit, self._profiler, guard)
            on_failure.pop_all()
        self._note(compilation=outcome.summary)
        if outcome.fallbacks:
            self._report_despite_policy(outcome.fallbacks)

    def _tell_capacity(self, limit: DeviceLimit | None) -> None:
        """Tell the device tier what all models may take together, and hold them to that."""
        if limit and (tier := self._commons.tier):
            limit.enforce()  # An attempt that failed may have left the limit lifted.
            tier.capacity = limit.usable - limit.context - self._platform.memory().slack

    def _note_compression(self, plan: MemoryPlan) -> None:
        offload = self.lanes.offload
        sizes = {placement.name: offload.compressed_bytes(placement.name) for placement in plan.placements}
        host_bytes = plan.host_bytes_less({name: plain - real for name, (plain, real) in sizes.items()})
        self._note(host_bytes=host_bytes, compression=self._compression.summary(plan, offload))
        self._compression.in_use = False  # A fallback that stops the start is no reason to try again.
        if fallbacks := self._compression.fallbacks(plan, offload):
            self._fall_back(fallbacks)

    @contextmanager
    def _doubting_measurements(self, failure: Failure) -> Iterator[None]:
        """Around the choice of the next attempt. Neither a fallback nor a refusal may rest on a record."""
        if not self._measurements.is_reused or not self._has_device():
            yield
            return
        with suppress(Failure):
            if failure.reason is Reason.MEMORY_BUDGET_TOO_SMALL:  # The start that measured went on too.
                yield
                return
        log.warning("The start failed with kept measurements, so it measures again: %s", failure)
        if self._ranks.world_size > 1 and failure.reason is not Reason.MEMORY_BUDGET_TOO_SMALL:
            self._notify(self._restart)
            raise failure
        raise MeasureAgain

    def _gives_up_compression(self, attempt: Attempt, failure: Failure) -> bool:
        """Whether to repeat a failed attempt with plain blocks. It raises if that takes new processes."""
        is_alike = failure.reason is Reason.MEMORY_BUDGET_TOO_SMALL  # All ranks find that together.
        if not (obstacle := self._compression.obstacle_in(failure)) or (
            is_alike and not attempt.is_last_resort
        ):
            return False
        if not is_alike and (self._ranks.world_size > 1 or not self._has_device()):
            self._notify(replace(self._restart, why_plain=obstacle))
            raise failure
        self._compression.give_up(obstacle)
        return True

    def _has_device(self) -> bool:
        try:
            self._platform.check()
        except RuntimeError:
            return False
        return True

    def _start_as_planned(self, attempt: Attempt) -> None:
        with self._stopping_other_ranks(attempt):
            self._load(attempt)
            self._fall_back(self.lanes.offload.fallbacks)
            self._warm_up(attempt)
            self._finalize(attempt)

    def _start_within(self, limit: DeviceLimit, attempt: Attempt) -> Attempt:
        """Returns the attempt with the resident blocks that were chosen."""
        self._fit = fit = self._find_fit(limit, replace(attempt, on_trial=True))
        if fit and fit.is_kept:
            with self._stopping_other_ranks(attempt), failing_as(Reason.BACKEND_FAILED):
                if attempt.can_finalize:
                    self._load(replace(attempt, on_trial=True))
                self._fit = fit = self._trials.on_this_link(fit)
        if fit:  # Otherwise the limit still holds, but no block is made resident.
            message = f"Untiled, a request of {fit.profile.cost.measured.pixels} pixels does not fit."
            self._fall_back([Failure(Reason.VAE_TILED, message)] if fit.tiled_vae else [])
            above_device = limit.check_capacity()
            self._report_despite_policy([] if self._config.chooses_offload else above_device)
            plan = self._compression.filled(fit.plan, fit.room_in(limit.usable), fit.profile.timings)
            attempt = replace(attempt, plan=plan)
            self._note(measurements="reused" if fit.is_kept else "measured")
        self._update(stage=Stage.LOADING, **attempt.plan.report_fields())
        if attempt.can_finalize:
            with self._stopping_other_ranks(attempt):
                if fit and fit.is_kept:
                    self._assembler.finalize(attempt.plan, self.lanes)
                    self._warm_up(attempt)
                self._finalize(attempt)
                self._fall_back(self.lanes.offload.fallbacks)
        else:
            self._unload()
            self._start_as_planned(attempt)
        if fit and fit.is_kept:
            self._trials.adopt(None if self.runner.warmup_skipped else self.capabilities)
        limit.enforce()
        return attempt

    def _find_fit(self, limit: DeviceLimit, attempt: Attempt) -> Fit | None:
        """Load the pipeline and measure it, or refuse the limit. Returns None if it cannot be measured."""
        limit.enforce()  # An attempt that failed may have left the limit lifted.
        fit = self._try(limit, attempt) if limit.floor(attempt.plan) <= limit.size else None
        if not fit and self._lanes and self.runner.warmup_skipped:  # No request is known to work.
            return None
        if not fit and attempt.is_last_resort and not attempt.plan.is_compressed:
            self._unload()
            with limit.lifted() as lifted:  # This is only to learn how large a budget would do.
                if not (fit := self._try(limit, attempt) if lifted else None):
                    raise refusal(limit, attempt.plan, None)
        no_room = f"There is no room for {attempt.plan.offload.name}."
        if not fit or (fit.profile.need > limit.size and not attempt.is_last_resort):
            raise Failure(Reason.MEMORY_BUDGET_TOO_SMALL, no_room)
        if fit.profile.need > limit.size:
            raise refusal(limit, attempt.plan, fit.profile)
        if attempt.needs_headroom and fit.profile.need + fit.headroom > limit.size:
            raise NoHeadroom(Reason.MEMORY_BUDGET_TOO_SMALL, no_room)
        return fit

    def _try(self, limit: DeviceLimit, attempt: Attempt) -> Fit | None:
        """Returns None if memory runs out, or if no warm-up works."""
        if trial := self._trials.recall(attempt):
            return self._trials.fit_of(trial, attempt)
        fit = self._run_trial(limit, attempt)
        # A later start would have to find these two out by itself.
        if not (self._lanes and (self.runner.warmup_skipped or self.runner.sharing.off is Separate.STATEFUL)):
            self._trials.keep(attempt, fit, self._capabilities)
        return fit

    def _run_trial(self, limit: DeviceLimit, attempt: Attempt) -> Fit | None:
        subject = [*subject_of(attempt), limit.is_lifted]
        lost = LostTrials(subject, self._ranks.lockstep, self._restart, self._notify)
        try:
            with self._stopping_other_ranks(attempt):
                self._load(attempt)
                with failing_as(Reason.WARMUP_FAILED), lost.trying("warm-up"):
                    self._warm_up(attempt)
                assert self._profiler
                run = TrialRun(
                    self.lanes, self.capabilities, self._profiler, limit, self._ranks, self._commons, lost
                )
                with failing_as(Reason.WARMUP_FAILED):
                    return None if self.runner.warmup_skipped else run.measure(attempt, self._pool)
        except Failure as failure:
            if failure.reason is not Reason.DEVICE_OUT_OF_MEMORY:
                raise
        return None

    def _open_to_larger_requests(self, fit: Fit, spare: int, evictable: int) -> None:
        """Let requests evict resident blocks, and offer no more than they then have room for."""
        parallel = self._config.parallel
        runs_alone = not (parallel.layout.splits_requests or parallel.sharded)
        evictable = min(self._ranks.all_gather_object(evictable))
        reserved = fit.profile.activations
        room = RequestRoom(fit.profile.cost, reserved + max(0, spare), evictable, runs_alone, reserved)
        for runner in self.lanes.runners:
            runner.room = room
        self._capabilities = replace(self.capabilities, capacity=room.capacity)

    def _load(self, attempt: Attempt) -> None:
        def progress(percent: int) -> None:
            self._update(stage=Stage.LOADING, percent=percent)

        self._lanes = self._assembler.assemble(attempt, progress, self._undo)
        self.runner.on_step = self.runner.on_part = lambda: self.on_progress()
        set_up_as_measured(self._lanes, self._fit)

    def _warm_up(self, attempt: Attempt) -> None:
        self._update(stage=Stage.WARMING_UP, percent=None)
        with failing_as(Reason.WARMUP_FAILED):
            self._capabilities = replace(self.lanes.warm_up(self._config), known=attempt.known)
            self._compilation.on_demand()

    def _finalize(self, attempt: Attempt) -> None:
        self._fall_back([self.runner.warmup_skipped] if self.runner.warmup_skipped else [])
        self._assembler.finalize(attempt.plan, self.lanes)

    def _unload(self) -> None:
        self._undo.close()
        self._free_memory()

    @contextmanager
    def _stopping_other_ranks(self, attempt: Attempt) -> Iterator[None]:
        """With several ranks, tell the supervisor of a failure before it is undone.

        Undoing needs the other ranks, and they may be waiting for this one in a collective. So the supervisor
        must end them all, or start them again. That is not needed for a failure that all ranks have alike.
        """
        try:
            yield
        except Failure as failure:
            ran_out_on_trial = attempt.on_trial and failure.reason is Reason.DEVICE_OUT_OF_MEMORY
            alike = isinstance(failure, CacheUnsupported) or ran_out_on_trial
            if self._ranks.world_size > 1 and not alike:
                log.exception("Rank %d failed", self._ranks.rank)
                if self._measurements.is_reused:
                    self._notify(self._restart)  # New ranks measure again.
                elif obstacle := self._compression.obstacle_in(failure):
                    self._notify(replace(self._restart, why_plain=obstacle))
                elif attempt.ordinary_loader_may_help(failure):
                    self._notify(replace(self._restart, cause=str(failure)))
                else:
                    self._notify(self._report.model_copy(update={"error": Finding.of(failure)}))
            raise

    def _free_memory(self) -> None:
        """Call this outside any `except` block, since a traceback keeps the failed attempt's models alive."""
        self._lanes = None
        gc.collect()
        self._platform.release_cached()

    # The report

    def _note(self, **changes: Any) -> None:
        self._report = self._report.model_copy(update=changes)

    def _update(self, **changes: Any) -> None:
        self._note(**changes)
        self._notify(self.report())

    def _fall_back(self, fallbacks: Sequence[Failure]) -> None:
        planning.allow_fallbacks(fallbacks, self._config)
        self._report_despite_policy(fallbacks)

    def _report_despite_policy(self, fallbacks: Sequence[Failure]) -> None:
        """Report fallbacks, even under `fallbackPolicy: Fail`.

        This suits those that describe the device, while the worker still does all that the spec asks.
        """
        for fallback in fallbacks:
            log.warning("Falling back: %s", fallback)
        findings = map(Finding.of, fallbacks)
        self._update(fallback_reasons=[*self._report.fallback_reasons, *findings])
