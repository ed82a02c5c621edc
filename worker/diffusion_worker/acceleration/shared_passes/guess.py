"""Runs one guessed pass on a helper thread, which stops at each block and leaves the block to its lane.

The helper runs only while the lane waits for it, so the model and offload need no locks. All blocks compute
on the lane's thread, and the helper runs only the model's code between them.
"""

import contextvars
import traceback
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import Any, NamedTuple

from torch import nn

from diffusion_worker.acceleration import context_parallel
from diffusion_worker.acceleration.shared_passes.arguments import Arguments, copied, same
from diffusion_worker.acceleration.shared_passes.snapshot import Snapshot
from diffusion_worker.acceleration.step_cache import CacheBranch
from diffusion_worker.compat import torch_compat
from diffusion_worker.hooks import Method
from diffusion_worker.platforms.errors import is_out_of_memory


class _Dropped(BaseException):
    """Unwinds a helper. It is no Exception, so that a model does not catch it."""


class _BlockCall(NamedTuple):
    block: nn.Module
    arguments: Arguments
    modes: torch_compat.ThreadModes
    split: context_parallel.SplitPass | None


class Guess:
    """One pass with foretold arguments. It ends with an `output`, with an `error`, or by being dropped.

    Unless `falls_back`, running out of memory fails the lane's own pass at once. Were that to go on, its
    collectives would meet those of the other ranks' guesses.
    """

    def __init__(
        self, arguments: Arguments, branch: CacheBranch | None, device_type: str, falls_back: bool
    ) -> None:
        self.arguments, self.branch, self._falls_back = arguments, branch, falls_back
        self.finished = False  # It has an output.
        self.output: Any = None
        self.error: Exception | None = None
        self.has_turn = False  # Its helper is running.
        self._given = copied(arguments)
        self._before, self._device_type = Snapshot(self._given), device_type
        self._first_modes = self._modes()
        self._waiting: _BlockCall | None = None
        self._to_helper: SimpleQueue[Any] = SimpleQueue()
        self._to_lane: SimpleQueue[_BlockCall | None] = SimpleQueue()

    def stands_for(self, arguments: Arguments) -> bool:
        """Whether its output is that of the call which the lane is making now."""
        is_next = not self.branch or self.branch.is_called
        is_alike = self.finished and is_next and self._first_modes == self._modes()
        return is_alike and self.is_intact and same(self.arguments, arguments)

    @property
    def is_intact(self) -> bool:
        """Whether nothing has written to its arguments since it began."""
        return Snapshot(self._given) == self._before

    # On the lane's thread

    def start(self, forward: Method, helper: Executor) -> None:
        """Run the model up to its first block."""

        def submit() -> None:
            ended = helper.submit(contextvars.copy_context().run, self._run, forward)
            ended.add_done_callback(lambda _: self._to_lane.put(None))

        try:
            self._take_turn(submit)
        except RuntimeError as error:  # No thread could be started.
            self.error = error
        self._check_memory()

    def waits_for(self, block: nn.Module) -> bool:
        """Whether it has reached this block, and would run it in the modes that this thread is in."""
        call = self._waiting
        return call is not None and call.block is block and call.modes == self._modes()

    def run_block(self, forward: Method) -> Any:
        """Compute the block that it waits for. Pass the result to `resume`."""
        assert self._waiting
        args, kwargs = self._waiting.arguments
        try:
            with self._own_cache(), context_parallel.within(self._waiting.split):
                return forward(*args, **kwargs)
        except Exception as error:
            self.error = error
        self._check_memory()
        return None

    def resume(self, output: Any) -> None:
        """Give it its block's output, and run the model up to the next block."""
        self._take_turn(lambda: self._to_helper.put(_Dropped if self.error else output))
        self._check_memory()

    def drop(self) -> None:
        """End it, if it has not ended yet."""
        while self._waiting:
            self._take_turn(lambda: self._to_helper.put(_Dropped))

    def _check_memory(self) -> None:
        if self.error and not self._falls_back and is_out_of_memory(self.error):
            traceback.clear_frames(self.error.__traceback__)  # They hold activations.
            raise self.error

    def _take_turn(self, wake: Callable[[], object]) -> None:
        with self._own_cache():
            self._waiting, self.has_turn = None, True
            try:
                wake()
                self._waiting = self._to_lane.get()
            finally:
                self.has_turn = False

    def _own_cache(self) -> AbstractContextManager[object]:
        return self.branch.running() if self.branch else nullcontext()

    def _modes(self) -> torch_compat.ThreadModes:
        return torch_compat.ThreadModes.current(self._device_type)

    # On the helper's thread

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any:
        """Wait until the lane has computed the block."""
        self._to_lane.put(_BlockCall(block, arguments, self._modes(), context_parallel.current_pass()))
        if (output := self._to_helper.get()) is _Dropped:
            raise _Dropped
        return output

    def _run(self, forward: Method) -> None:
        if self.error:  # It was queued, although `start` failed.
            return
        try:
            with self._first_modes.entered():
                self.output = forward(*self._given[0], **self._given[1])
            self.finished = True
        except _Dropped:
            pass
        except Exception as error:
            self.error = error
