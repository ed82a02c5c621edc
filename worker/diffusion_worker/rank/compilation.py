"""Compiles a warm model before it is ready, if the spec asks for that or if it pays.

The warm-up's guesses run uncompiled, since their odd shapes would each need graphs that no request uses.

A lone worker with `compile: true` compiles *on demand*: one request now, and any other that needs it later.
Every other worker compiles only now, for the requests that it expects, so that none waits for the compiler.
It proves that those give the uncompiled image, and that the largest request still fits.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker import turns
from diffusion_worker.acceleration.compilation import CompileError, Compiler
from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.planner.compilation import Choice, choose
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.platforms.base import Platform
from diffusion_worker.rank.commons import Commons
from diffusion_worker.rank.expected_requests import expected_requests
from diffusion_worker.rank.fitting.fit import Fit
from diffusion_worker.rank.fitting.memory_profiler import MemoryProfiler
from diffusion_worker.rank.kernels import Proving
from diffusion_worker.rank.lanes import Lanes
from diffusion_worker.rank.measurement_keys import of_plan
from diffusion_worker.rank.measurements import Measurements
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.requests.params import RequestParams

log = logging.getLogger(__name__)
_MOST_DIFFERENCE = 0.05  # The mean difference of pixels from 0 to 1 that rounding may explain.
_MOST_GROWTH = 1.05  # Of activations. It takes half of the margin that the measurement adds.
_ASKED = "the spec has compile: true"
_FITS, _CHOICE = "fits-compiled", "choice-to-compile"
_MOST_COMPARED = 2**20  # Values of one output. The pod's memory has no room for copies of a whole video.


@dataclass(frozen=True)
class Guard:
    """Has the ranks start again without compiling, if that ends one of them or loses its device."""

    obstacle: str  # What compiling did to an earlier set of ranks.
    proving: Proving
    restart: Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """A sentence for the report, and the fallback if a compilation that nobody asked for did not work."""

    summary: str | None = None
    fallbacks: tuple[Failure, ...] = ()


@dataclass(frozen=True)
class Compilation:
    """For one attempt at starting. Its public methods are collectives, which all ranks must call together."""

    config: WorkerConfig
    platform: Platform
    ranks: ParallelState
    commons: Commons
    lanes: Lanes
    capabilities: PipelineCapabilities
    measurements: Measurements

    def on_demand(self) -> None:
        """Call this after the warm-up, so that memory is measured as requests will run."""
        compiler, proven = self.lanes.compiler, self.lanes.runners[0].caller.proven
        if compiler and compiler.on_demand:
            compiler.open()
            if proven:
                self._run(proven)

    def ahead_of_requests(
        self, plan: MemoryPlan, fit: Fit | None, profiler: MemoryProfiler | None, guard: Guard
    ) -> Outcome:
        """Call this last, when the blocks are where they will be while the worker serves."""
        if not (compiler := self.lanes.compiler):
            return Outcome()
        if compiler.on_demand:
            return Outcome(f"Compiled: {_ASKED}.")
        asked = self.config.compile
        choice = Choice(True, _ASKED) if asked else self._choose(plan, fit)
        choice = min(self.ranks.all_gather_object(choice))  # One rank that declines decides for all.
        if not choice.compiles:
            return Outcome(f"Not compiled: {choice.why}.")
        if not (obstacle := "" if asked else guard.obstacle):
            with nullcontext() if asked else self._guarded(guard):
                obstacle = self._obstacle_on_any_rank(partial(self._compile, compiler))
                known = self.measurements.recall(_FITS, bool, of_plan(plan))
                if not obstacle and fit and profiler and not known:
                    obstacle = self._obstacle_on_any_rank(partial(self._check_fit, fit, profiler))
                    self.measurements.keep(_FITS, not obstacle, of_plan(plan))
        for runner in self.lanes.runners:
            runner.forget_trial()
        if not obstacle:
            graphs = "1 graph" if compiler.graphs == 1 else f"{compiler.graphs} graphs"
            return Outcome(f"Compiled into {graphs}: {choice.why}.")
        if asked:
            raise CompileError(Reason.COMPILE_FAILED, obstacle)
        compiler.turn_off()
        self.platform.release_cached()
        summary = f"Not compiled: it did not work, although {choice.why}."
        return Outcome(summary, (Failure(Reason.COMPILE_SKIPPED, obstacle),))

    @contextmanager
    def _guarded(self, guard: Guard) -> Iterator[None]:
        no_room = partial(guard.restart, "Compiled, a request needs more device memory than one rank has.")
        with guard.proving(), self.ranks.lockstep.restarting(no_room):
            try:
                yield
            except RuntimeError as lost:  # A trial's own errors are obstacles, and do not get here.
                guard.restart(f"the kernels lost the device: {describe(lost)}")
                raise Failure(Reason.DEVICE_LOST, describe(lost)) from lost

    def _choose(self, plan: MemoryPlan, fit: Fit | None) -> Choice:
        if self.lanes.runners[0].warmup_skipped:
            return Choice(False, "no request is known to work, so there is none to compile for")
        dtypes = {getattr(dit, "dtype", None) for dit in self.lanes.runners[0].dits}
        if torch.bfloat16 in dtypes and not self.platform.has_fast_bfloat16():
            return Choice(False, "torch does not compile bfloat16 for this GPU")
        if not fit or not (timings := fit.profile.timings):
            return choose(plan, None)
        # Each start times the link anew. The choice changes images, so it stays with the kept block times.
        choice = self.measurements.recall(_CHOICE, Choice, timings.block_seconds) or choose(plan, timings)
        self.measurements.keep(_CHOICE, choice, timings.block_seconds)
        return choice

    def _obstacle_on_any_rank(self, work: Callable[[], str | None]) -> str:
        try:
            obstacle = work()
        except Exception as error:
            log.warning("A compiled trial failed", exc_info=True)
            obstacle = f"A trial failed with {describe(error)[:600]}"
        self.platform.check()
        return next(filter(None, self.ranks.all_gather_object(obstacle)), "")

    def _compile(self, compiler: Compiler) -> str | None:
        """Every rank runs every request, whatever goes wrong, since the others may need it in collectives."""
        obstacles: list[str | None] = []
        compiler.open()
        caller = self.lanes.runners[0].caller
        for number, params in enumerate(expected_requests(self.config, self.capabilities, caller)):
            try:
                with compiler.uncompiled(keeps_stand_ins=self.config.shares_device) as stand_ins:
                    expected = self._run(params)
            except Exception as error:
                if not number:
                    raise
                log.warning("Nothing is compiled for a request that fails with %s", describe(error))
                continue
            for stand_in in stand_ins:
                self._give_way()
                if not compiler.error:
                    with self.lanes.runners[0].counting():
                        compiler.compile_ahead(stand_in, self.lanes.runners[0].on_step)
            lanes = range(1 if number else len(self.lanes.runners))
            obstacles += [_mismatch(self._run(params, lane), expected) for lane in lanes]
        compiler.freeze()
        return compiler.error or next(filter(None, obstacles), None)

    def _check_fit(self, fit: Fit, profiler: MemoryProfiler) -> str | None:
        runner = self.lanes.runners[0]
        room, runner.room = runner.room, None  # It must fit without a loan.
        self._give_way()
        try:
            profile = self.commons.on_lane(0, partial(profiler.measure, runner, self.capabilities))
        finally:
            runner.room = room
        most = max(_MOST_GROWTH * fit.profile.activations, room.free if room else 0)
        fits = profile and profile.activations <= most
        return None if fits else "Compiled, the largest request needs more device memory than there is."

    def _run(self, params: RequestParams, lane: int = 0) -> NDArray[np.float32]:
        self._give_way()
        return _sample(self.commons.on_lane(lane, partial(self.lanes.runners[lane].run_unchecked, params)))

    def _give_way(self) -> None:
        self.lanes.runners[0].on_step()
        with turns.giving_way():
            pass  # The requests that wait run now.


def _sample(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """A copy of evenly spread pixels of each frame, from 0 to 1. A value that is not finite becomes 2."""
    step = math.ceil(math.sqrt(pixels.size / _MOST_COMPARED))
    values = pixels[:, ::step, ::step].astype(np.float32)
    values /= 255 if pixels.dtype == np.uint8 else 1
    return np.nan_to_num(values, nan=2, posinf=2, neginf=2)


def _mismatch(compiled: NDArray[np.float32], expected: NDArray[np.float32]) -> str | None:
    difference = float(np.abs(compiled - expected).mean())
    if difference <= _MOST_DIFFERENCE:
        return None
    return f"Compiled, a trial's pixels differ from the uncompiled ones by {difference:.0%} on average."
