"""Wraps a lane's DiTs, and decides when a step's later passes are guessed.

Passes are guessed only after a *clean* step, in which no pass changed the model or its own arguments, or drew
a random number. If that happens in a shared step all the same, the passes may have disturbed each other. The
request then runs again from its start, without sharing.
"""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from diffusion_worker.acceleration.shared_passes.arguments import Arguments, Pattern, copied
from diffusion_worker.acceleration.shared_passes.blocks import OnBlock, SharedBlocks
from diffusion_worker.acceleration.shared_passes.guess import Guess
from diffusion_worker.acceleration.shared_passes.separate import RunSeparately, Separate
from diffusion_worker.acceleration.shared_passes.snapshot import Snapshot, random_state
from diffusion_worker.acceleration.step_cache import StepCache
from diffusion_worker.compat import torch_compat
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.hooks import HookOrder, Method, wrap_model
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.errors import is_out_of_memory

log = logging.getLogger(__name__)
MAX_PASSES = 4  # Any further passes of a step run alone.
_MOST_MISSES = 2  # After this many steps in a row with a wrong guess, a request makes no more.


@dataclass
class _Step:
    """What one DiT has done in one step."""

    first: Arguments
    passes: int = 1
    # The model and the first pass's arguments as the step began. It is None if the step is not watched.
    before: tuple[Snapshot, Snapshot] | None = None
    dirty: bool = False
    is_shared: bool = False
    # For each later pass: its guess until it is called, and then its pattern.
    guesses: dict[int, Guess] = field(default_factory=dict)
    patterns: list[Pattern] = field(default_factory=list)
    missed: bool = False


@dataclass
class _Request:
    """What one call of the pipeline has shown so far."""

    step_number: Callable[[], int]
    streamed: set[str]  # The DiTs that have blocks to copy.
    stopped: Separate | None
    was_guided: bool  # The step before had several passes, or the first step may have.
    number: int | None = None
    steps: dict[str, _Step] = field(default_factory=dict)
    # The DiTs' patterns from the step before. A DiT that has not run yet, such as a second expert, gets those
    # of its class, unless any step has been dirty.
    patterns: dict[str | type, list[Pattern]] = field(default_factory=dict)
    have_run: set[str] = field(default_factory=set)
    was_dirty: bool = False
    misses: int = 0
    hits: int = 0


class PassSharing:
    """Shares trips between the passes of one lane's DiTs. `blocks` holds each DiT's offloaded blocks.

    Create it before the offload manager wraps the blocks, and call `attach` afterwards.
    """

    def __init__(
        self,
        dits: Mapping[str, nn.Module],
        blocks: Mapping[str, Sequence[nn.Module]],
        cache: StepCache | None,
        platform: Platform,
        ranks: ParallelState,
        undo: ExitStack,
        thread: Callable[[str], ThreadPoolExecutor] | None = None,
    ) -> None:
        """`thread` gives the helper thread of a name, if those are shared with other models."""
        self.off: Separate | None = None  # Set if no request may share.
        self.latest: Separate | None = None  # Why the latest guided request did not.
        # Whether passes run separately after memory has run out. One rank of several cannot decide that.
        self._falls_back = not ranks.layout.splits_requests
        self.shared_passes = self.wasted_passes = 0
        self.most_passes = 1  # The most that have shared a trip.
        self._dits = {name: dits[name] for name in blocks}
        self._cache, self._ranks, self._undo = cache, ranks, undo
        self._device = platform.device
        # A guess calls these, so that offload sees one call of the model.
        self._forwards = {name: dit.forward for name, dit in self._dits.items()}
        # A pass keeps its thread, because a GPU's libraries hold workspaces and plans for each thread.
        self._helpers = [
            thread(name) if thread else undo.enter_context(ThreadPoolExecutor(1, name, platform.enter_thread))
            for name in (f"pass-{number}" for number in range(1, MAX_PASSES))
        ]
        self._last_blocks: dict[str, nn.Module] = {}  # The block that each DiT runs last.
        self._ignored: set[int] | None = None
        self._request: _Request | None = None
        self.blocks = SharedBlocks([block for own in blocks.values() for block in own], undo)

    def attach(self, is_streamed: Callable[[str], bool]) -> None:
        """`is_streamed` says whether any block of a DiT has to be copied or gathered at present."""
        self._is_streamed = is_streamed
        for name, dit in self._dits.items():
            wrap_model(dit, "forward", HookOrder.SHARE_PASSES, partial(self._calling, name), self._undo)
        self.blocks.attach()

    @property
    def has_trips(self) -> bool:
        return any(map(self._is_streamed, self._dits))

    @property
    def is_on(self) -> bool:
        return not self.off and self.has_trips

    @property
    def why_separate(self) -> Separate | None:
        """For the status. Where no block moves, there is nothing to explain."""
        return (self.off if self.has_trips else None) or self.latest

    def counters(self) -> dict[str, float]:
        return {"shared_passes": self.shared_passes, "wasted_passes": self.wasted_passes}

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """The context for measuring memory, in which running out of it is an error."""
        falls_back, self._falls_back, self.most_passes = self._falls_back, False, 1
        try:
            yield
        finally:
            self._falls_back = falls_back

    @contextmanager
    def around(
        self, step_number: Callable[[], int], separately: Separate | None = None, may_guide: bool = True
    ) -> Iterator[None]:
        """Enter this for each call of the pipeline. `step_number` says which step a pass belongs to.

        Without `may_guide`, the first step is not watched. If that was wrong, sharing begins a step later.
        """
        streamed = set(filter(self._is_streamed, self._dits))
        # A rank group's ranks vote at each pass, and one of them may have blocks evicted.
        if self.off or not (streamed or (self._dits and self._ranks.layout.splits_requests)):
            yield
            return
        self._request = request = _Request(step_number, streamed, separately, may_guide)
        try:
            yield
        except RuntimeError as error:
            holds_guesses = any(step.guesses for step in request.steps.values())
            if holds_guesses and self._falls_back and is_out_of_memory(error):
                raise RunSeparately(Separate.OUT_OF_MEMORY) from None
            raise
        finally:
            self._end_step(request)
            self._request = None
            if request.stopped or request.hits:
                self.latest = request.stopped
            elif request.was_dirty:
                self.latest = Separate.STATEFUL

    def _calling(self, name: str, forward: Method) -> Method:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (request := self._request):
                return forward(*args, **kwargs)
            if (number := request.step_number()) != request.number:
                self._end_step(request)
                request.number = number
            if step := request.steps.get(name):
                return self._later_pass(request, name, step, forward, (args, kwargs))
            request.steps[name] = step = _Step(copied((args, kwargs)))
            return self._first_pass(request, name, step, forward, (args, kwargs))

        return call

    def _first_pass(
        self, request: _Request, name: str, step: _Step, forward: Method, given: Arguments
    ) -> Any:
        dit, foretold = self._dits[name], []
        if request.was_guided and name in request.streamed and not request.stopped:
            step.before = self._snapshot(name), Snapshot(step.first)
            is_new = name not in request.have_run and not request.was_dirty
            source = type(dit) if is_new else name
            foretold = [pattern.foretell(step.first) for pattern in request.patterns.get(source, ())]
        for key in (name, type(dit)):  # They hold the last step's tensors.
            request.patterns.pop(key, None)
        request.have_run.add(name)
        if self._all_agree(bool(foretold) and None not in foretold):
            return self._run_shared(request, name, step, forward, given, list(filter(None, foretold)))
        if not step.before:
            return forward(*given[0], **given[1])
        # The model is compared only when a second pass comes, which spares a request that has none.
        return self._run_watched(step, forward, given, partial(self._last_blocks.__setitem__, name))

    def _later_pass(
        self, request: _Request, name: str, step: _Step, forward: Method, given: Arguments
    ) -> Any:
        index, step.passes = step.passes - 1, step.passes + 1
        guess = step.guesses.pop(index, None)
        if step.before and not step.dirty and step.before != (self._snapshot(name), Snapshot(step.first)):
            step.dirty = True
        is_watched = step.before is not None and not step.dirty and step.passes <= MAX_PASSES
        if self._all_agree(is_watched and guess is not None and guess.stands_for(given)):
            assert guess
            step.patterns.append(Pattern(step.first, guess.arguments))
            self.shared_passes, request.hits = self.shared_passes + 1, request.hits + 1
            if guess.branch:
                guess.branch.commit()
            return guess.output
        if guess:
            self.wasted_passes += 1
            # Under a step cache, a pass falls behind if the first skips blocks that it needs.
            step.missed |= guess.finished or guess.error is not None or not self._cache
        del guess  # Its output and its cache take device memory.
        if not is_watched:
            return forward(*given[0], **given[1])
        step.patterns.append(Pattern(step.first, copied(given)))
        return self._run_checked(name, step, forward, given)

    def _run_checked(
        self, name: str, step: _Step, forward: Method, given: Arguments, guesses: Sequence[Guess] = ()
    ) -> Any:
        """Like `_run_watched`, but a change to the model marks the step as dirty too."""
        last_block, is_first = self._last_blocks.get(name), True

        def check_model() -> None:
            assert step.before
            step.dirty = step.dirty or step.before[0] != self._snapshot(name)

        def on_block(block: nn.Module) -> None:
            nonlocal is_first
            # A model may keep something on itself for just the length of a call.
            if is_first or block is last_block:
                check_model()
            is_first = False

        try:
            return self._run_watched(step, forward, given, on_block, guesses)
        finally:
            check_model()

    def _run_watched(
        self, step: _Step, forward: Method, given: Arguments, on_block: OnBlock, guesses: Sequence[Guess] = ()
    ) -> Any:
        """Run a pass, and mark its step as dirty if it changes its arguments or draws a random number."""
        before = Snapshot(given), random_state(self._device)
        with self.blocks.watching(on_block, guesses):
            output = forward(*given[0], **given[1])
        if before != (Snapshot(given), random_state(self._device)):
            step.dirty = True
        return output

    def _run_shared(
        self,
        request: _Request,
        name: str,
        step: _Step,
        forward: Method,
        given: Arguments,
        foretold: Sequence[Arguments],
    ) -> Any:
        """Run a step's first pass, with a guess at each later one beside it."""
        for index, arguments in enumerate(foretold):
            branch = self._cache.branch(name, index + 1) if self._cache else None
            step.guesses[index] = Guess(arguments, branch, self._device.type, self._falls_back)
        step.is_shared = True
        guesses = list(step.guesses.values())
        self.most_passes = max(self.most_passes, len(guesses) + 1)

        def all_passes(*args: Any, **kwargs: Any) -> Any:
            for guess, helper in zip(guesses, self._helpers, strict=False):
                guess.start(self._forwards[name], helper)
            return forward(*args, **kwargs)

        try:
            output = self._run_checked(name, step, all_passes, given, guesses)
        finally:  # An error may come from such a change too.
            if step.dirty or not all(g.is_intact for g in guesses):
                self.off = Separate.STATEFUL
                raise RunSeparately(self.off)
        for error in filter(None, (guess.error for guess in guesses)):
            traceback.clear_frames(error.__traceback__)  # They hold activations.
            log.debug("A guessed pass failed with %s", type(error).__name__)
            if is_out_of_memory(error):
                request.stopped = Separate.OUT_OF_MEMORY
        return output

    def _end_step(self, request: _Request) -> None:
        if not (steps := request.steps):
            return
        request.steps, request.patterns = {}, {}
        request.was_guided = any(step.passes > 1 for step in steps.values())
        for name, step in steps.items():
            self.wasted_passes += len(step.guesses)
            if step.is_shared:
                request.misses = request.misses + 1 if step.missed or step.guesses else 0
            if not step.dirty:
                request.patterns[name] = request.patterns[type(self._dits[name])] = step.patterns
            elif step.passes > 1:
                request.was_dirty = True
        if request.misses >= _MOST_MISSES:
            request.stopped = request.stopped or Separate.UNFORESEEN

    def _snapshot(self, name: str) -> Snapshot:
        if self._ignored is None:
            # Offload swaps the blocks' parameters, and a step cache keeps each pass's state apart.
            inside = (each for block in self.blocks.modules for each in block.modules())
            self._ignored = {id(torch_compat.parameter_table(module)) for module in inside}
            self._ignored.update(map(id, self._cache.managers().values() if self._cache else ()))
        return Snapshot(self._dits[name], self._ignored)

    def _all_agree(self, yes: bool) -> bool:
        """The ranks of a rank group compute each pass together, so they must all decide alike."""
        return not self._ranks.lockstep.any(not yes)
