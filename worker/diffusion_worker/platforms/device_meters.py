"""Time and memory on a device that torch has a module for."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from diffusion_worker.platforms.base import Memory, Stopwatch, Stream

_LAPS = 256  # More than the blocks that a host can issue ahead of its device.
# The driver tells only what all processes use together. A new context is smaller than this, so more means
# that there are others. Ours can then not be measured, and is taken to be this large.
_LARGEST_CONTEXT = 5 * 2**28


class EventStopwatch(Stopwatch):
    """Reuses pairs of timing events. With every pair still in flight, a lap goes uncounted."""

    def __init__(self, stream: Stream, event: Callable[[], Any]) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._spare = deque((event(), event()) for _ in range(_LAPS))
        for pair in self._spare:
            for end in pair:
                stream.record(end)  # The driver's event is made at the first record.
        self._open: dict[int, tuple[Any, Any]] = {}  # By thread: a link has two that issue copies.
        self._flying: deque[tuple[Any, Any, int]] = deque()
        self._seconds, self._bytes = 0.0, 0

    def start(self) -> None:
        if not self._spare:
            self.read()
        with self._lock:
            if (thread := threading.get_ident()) not in self._open and self._spare:
                self._open[thread] = self._spare.popleft()
        if pair := self._open.get(thread):
            self._stream.record(pair[0])

    def stop(self, size: int = 0) -> None:
        if pair := self._open.pop(threading.get_ident(), None):
            self._stream.record(pair[1])
            self._flying.append((*pair, size))

    def read(self) -> tuple[float, int]:
        with self._lock:
            while self._flying and self._flying[0][1].query():
                began, ended, size = self._flying.popleft()
                self._seconds += max(0, began.elapsed_time(ended)) / 1000
                self._bytes += size
                self._spare.append((began, ended))
            return self._seconds, self._bytes


class AllocatorMemory(Memory):
    slack = 256 * 2**20

    def __init__(self, module: Any, index: int) -> None:
        self._module, self._index = module, index
        self._shared = self._outside() > _LARGEST_CONTEXT

    def limit(self, size: int | None) -> None:
        total = self._module.mem_get_info(self._index)[1]
        share = 1.0 if size is None else min(1.0, max(0, size) / total)
        self._module.set_per_process_memory_fraction(share, self._index)

    def held(self) -> int:
        return int(self._module.memory_allocated(self._index))

    def take_peak(self) -> int:
        peak = self._module.max_memory_allocated(self._index)
        self._module.reset_peak_memory_stats(self._index)
        return int(peak)

    def context(self) -> int:
        return _LARGEST_CONTEXT if self._shared else self._outside()

    def has_neighbours(self) -> bool:
        return self._shared

    def _outside(self) -> int:
        free, total = self._module.mem_get_info(self._index)
        return max(0, int(total - free - self._module.memory_reserved(self._index)))
