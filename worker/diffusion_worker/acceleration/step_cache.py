"""Runs a step cache on a pipeline's DiTs. A step cache skips blocks by reusing an earlier step's results.

This module tells the cache backend which step and guidance branch is running, empties the cache after each
request, and checks after the warm-up that it works.
"""

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers.guiders import BaseGuidance
from torch import nn

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import Cache
from diffusion_worker.acceleration.step_cache_backends import CACHE_BACKENDS, Hooked
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.compat.torch_compat import tree_leaves, tree_map_only
from diffusion_worker.hooks import HookOrder, Method, wrap_model
from diffusion_worker.platforms.errors import is_out_of_memory

# The largest error that `prove` accepts, relative to the output's norm. Rounding gives 0.02 in bfloat16, and
# a wrong residual about 1.
_REPLAY_ERROR = 0.1
_CACHE_MODULES = ("diffusers.hooks.", "cache_dit.")


class CacheUnsupported(Failure):
    """The cache does not work on a DiT.

    Installing it may have changed the models, so a start without the cache needs fresh ones.
    """


def unsupported_reasons(cache: Cache, dits: Mapping[str, nn.Module]) -> Iterator[Failure]:
    """Why the cache cannot work, as far as meta models can show. It is used on all DiTs or on none."""
    if cache.backend == "none":
        return
    if not dits:
        yield Failure(Reason.CACHE_UNSUPPORTED, f"{cache.backend} needs a DiT, and the pipeline has none.")
    try:
        for name, dit in dits.items():
            with _as_unsupported(cache, name, dit):
                CACHE_BACKENDS[cache.backend](dit, cache.options)
    except CacheUnsupported as failure:
        yield failure.with_traceback(None)


@contextmanager
def _as_unsupported(cache: Cache, name: str, dit: nn.Module) -> Iterator[None]:
    """Turn an error into a CacheUnsupported that names the DiT. Failures and out-of-memory errors pass."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or is_out_of_memory(error):
            raise
        why = error if type(error) is ValueError else describe(error)
        message = f"{cache.backend} cannot work on {name} ({type(dit).__name__}): {why}."
        raise CacheUnsupported(Reason.CACHE_UNSUPPORTED, message, name) from error


@contextmanager
def _giving_up_on_own_errors() -> Iterator[None]:
    """End the warm-up if the cache's own code fails. Its further guesses would fail too, up to full size."""
    try:
        yield
    except Exception as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if is_out_of_memory(error) or not innermost.f_globals.get("__name__", "").startswith(_CACHE_MODULES):
            raise
        raise failed_warm_up(describe(error)) from error


def failed_warm_up(error: str) -> CacheUnsupported:
    return CacheUnsupported(Reason.CACHE_UNSUPPORTED, f"With the cache, the warm-up failed: {error}")


@dataclass
class _Call:
    """One call of a DiT."""

    branch: int = -1  # How many calls came before it in its step.
    blocks_run: int = 0


class CacheBranch:
    """A copy of the cache's state for a later call of this step, which runs early and may be discarded."""

    def __init__(self, cache: "StepCache", manager: Any, ahead: int) -> None:
        self._cache, self._manager, self._call = cache, manager, _Call(cache.call.branch + ahead)
        self._name, self._states = str(self._call.branch), {}
        if state := diffusers_compat.cache_states(manager).get(self._name):
            self._states[self._name] = own = copy.copy(state)
            # A cache replaces its residuals, but it may add to a number in place.
            numbers = {key: v for key, v in vars(own).items() if isinstance(v, torch.Tensor) and not v.ndim}
            vars(own).update(_cloned(numbers))

    @property
    def is_called(self) -> bool:
        """Whether the pipeline's current call is the one that this stands for."""
        return self._cache.call.branch == self._call.branch

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for each part of the early call."""
        current, self._cache.call = self._cache.call, self._call
        try:
            with diffusers_compat.using_cache_state(self._manager, self._name, self._states):
                yield
        finally:
            self._cache.call = current

    def commit(self) -> None:
        """Make the early call count as the current one."""
        diffusers_compat.cache_states(self._manager).update(self._states)
        self._cache.call = self._call


class StepCache:
    """The step caches of all of a pipeline's DiTs.

    Create it before the offload manager wraps the blocks, and call `attach` afterwards.
    """

    def __init__(
        self, cache: Cache, dits: Mapping[str, nn.Module], blocks: Sequence[nn.Module], undo: ExitStack
    ) -> None:
        self.cached_passes = 0
        self._cache, self._dits, self._undo = cache, dits, undo
        self._backends = {
            name: CACHE_BACKENDS[cache.backend](dit, cache.options) for name, dit in dits.items()
        }
        self.call, self._step = _Call(), 0  # The latest call, and its step.
        self._first_step: dict[str, int] = {}  # The step at which each DiT first ran in this request.
        self._full_pass_blocks: dict[str, int] = {}  # How many blocks each DiT ran in its first pass.
        # The arguments of one call of each DiT, kept until `prove` has run.
        self._samples: dict[str, Any] | None = {}
        self._eager = False
        for name, backend in self._backends.items():
            with _as_unsupported(cache, name, dits[name]):
                backend.install_under_offload()
        for block in blocks:
            wrap_model(block, "forward", HookOrder.COUNT_BLOCKS, self._counting, undo)

    @staticmethod
    def has_branches(cache: Cache) -> bool:
        """Whether this kind of cache has a state of its own for each call of a step, as `branch` needs."""
        return issubclass(CACHE_BACKENDS[cache.backend], Hooked)

    def attach(self, pipeline: Any, step_number: Callable[[], int]) -> None:
        """`step_number` counts a request's steps from 0."""
        self._pipeline, self._step_number = pipeline, step_number
        for guider in filter(_hooks_blocks, pipeline.components.values()):
            message = (
                f"{self._cache.backend} cannot work with {type(guider).__name__}, which changes the DiT's "
                "blocks between passes."
            )
            raise CacheUnsupported(Reason.CACHE_UNSUPPORTED, message)
        for name, dit in self._dits.items():
            with _as_unsupported(self._cache, name, dit):
                self._backends[name].install_over_offload()
            wrap_model(dit, "forward", HookOrder.STEP_CACHE, partial(self._calling, name), self._undo)

    def finish(self) -> None:
        """Call after each request, whether or not it succeeded."""
        self.call, self._step, self._first_step = _Call(), 0, {}
        for backend in self._backends.values():
            backend.forget()

    def managers(self) -> dict[str, Any]:
        """For each DiT, what holds the states of its branches."""
        return {name: each.manager for name, each in self._backends.items() if isinstance(each, Hooked)}

    def branch(self, name: str, ahead: int) -> CacheBranch:
        """The branch of the call that will come this many calls after the current one."""
        return CacheBranch(self, self.managers()[name], ahead)

    def counters(self) -> dict[str, float]:
        return {"cached_passes": self.cached_passes}

    def trust(self) -> None:
        """Do without `prove`, because it has passed on another copy of the same DiTs."""
        self._samples = None

    def prove(self) -> None:
        """Check the cache after the warm-up.

        A DiT that is given the same inputs again must skip blocks, and must give nearly the same output.
        """
        samples, self._samples, self._eager = self._samples or {}, None, True
        for name, (args, kwargs) in samples.items():
            with _as_unsupported(self._cache, name, self._dits[name]), torch.no_grad():
                outputs, before = [], self.cached_passes
                for self._step in range(3):
                    self.call, given = _Call(), _cloned((args, kwargs))
                    outputs.append(_first_tensor(self._dits[name](*given[0], **given[1])))
                self.finish()
                if self.cached_passes == before:
                    raise ValueError("it skips no block")
                if not (outputs[-1] - outputs[0]).norm() <= _REPLAY_ERROR * outputs[0].norm():
                    raise ValueError("a skipped step gives a wrong output")
        self._eager, self.cached_passes = False, 0

    def _position(self) -> tuple[int, int]:
        """The running step's index in the scheduler's steps, and their number."""
        if (scheduler := getattr(self._pipeline, "scheduler", None)) is None:
            raise ValueError(f"{self._cache.backend} needs a scheduler, and the pipeline has none")
        steps = len(scheduler.timesteps)
        skipped = getattr(scheduler, "begin_index", None) or 0  # Image-to-image starts part-way through.
        return min(skipped + self._step, steps - 1), steps

    def _counting(self, forward: Method) -> Method:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.call.blocks_run += 1
            return forward(*args, **kwargs)

        return counted

    def _calling(self, name: str, forward: Method) -> Method:
        backend = self._backends[name]

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._eager and (step := self._step_number()) != self._step:
                self.call, self._step = _Call(), step
            self.call = _Call(self.call.branch + 1)
            if name not in self._first_step:
                self._first_step[name] = self._step
                backend.begin(lambda: (0, 3) if self._eager else self._position(), self._eager)
            backend.before_call(self._step - self._first_step[name], self.call.branch)
            unproven = self._samples is not None and name not in self._samples
            sample = _cloned((args, kwargs)) if unproven else None
            with _giving_up_on_own_errors() if unproven else nullcontext():
                output = forward(*args, **kwargs)
            # Keep the sample only after the call has succeeded, since the warm-up may try inputs that raise.
            if sample and self._samples is not None:
                self._samples[name] = sample
            blocks_run = self.call.blocks_run
            self.cached_passes += blocks_run < self._full_pass_blocks.setdefault(name, blocks_run)
            return output

        return call


def _hooks_blocks(component: Any) -> bool:
    """Whether it is a guider that skips or perturbs blocks for one of its passes."""
    return (
        isinstance(component, BaseGuidance)
        and type(component).prepare_models is not BaseGuidance.prepare_models
    )


def _cloned(values: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.clone, values)


def _first_tensor(output: Any) -> torch.Tensor:
    return next(leaf for leaf in tree_leaves(output[0]) if isinstance(leaf, torch.Tensor)).float()
