"""The CPU, as itself and as a stand-in for a GPU.

`emulated` computes on the calling thread, from memory of its own that a real copy thread fills at
`link_rate`. It keeps CUDA's rules for streams and events, so a missing wait shows here as it would there.
"""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch

from diffusion_worker.platforms.base import PORTABLE_ATTENTION, Event, Memory, Platform, Stopwatch, Stream
from diffusion_worker.platforms.emulated_memory import CountedMemory

Work = Callable[[], object]
# Handing the interpreter's lock over and back takes longer than a small copy, so that one keeps it.
_SMALL = 2**18
_SMALL_MEMMOVE = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.pythonapi)
)


class _Record:
    """One record of an event. Its lock is held until it has happened."""

    __slots__ = ("error", "lock")

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.lock = threading.Lock()
        self.lock.acquire()

    def wait(self) -> None:
        with self.lock:
            if self.error:
                raise self.error


class HostEvent:
    def __init__(self) -> None:
        self.latest: _Record | None = None  # None: there is nothing to wait for.

    def synchronize(self) -> None:
        if latest := self.latest:
            latest.wait()


class CallerStream:
    """Work runs as it is issued, so a record has happened at once and a wait blocks the caller."""

    def wait(self, event: HostEvent) -> None:
        event.synchronize()

    def record(self, event: HostEvent) -> None:
        event.latest = None

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def run(self, work: Work) -> None:
        work()

    def synchronize(self) -> None:
        pass


class _Wire:
    """What all streams of one device copy through."""

    def __init__(self, rate: float) -> None:
        self._rate, self._idle_at = rate, 0.0

    def copy(self, target: torch.Tensor, source: torch.Tensor, issued: float) -> None:
        # On this thread alone, as a DMA engine would; torch would take the compute cores.
        size = source.nbytes
        (_SMALL_MEMMOVE if size < _SMALL else ctypes.memmove)(target.data_ptr(), source.data_ptr(), size)
        if self._rate:
            # Counted from when the link fell idle, so that a late wake-up is not paid for twice.
            self._idle_at = max(self._idle_at, issued) + size / self._rate
            time.sleep(max(0, self._idle_at - time.perf_counter()))


class ThreadStream:
    """Work is handed to the thread at each record, since nothing can observe it sooner."""

    def __init__(self, wire: _Wire) -> None:
        self._wire = wire
        self._issued: list[Work] = []
        self._lock = threading.Lock()  # A link has two threads that issue work.
        self._batches: SimpleQueue[tuple[list[Work], _Record] | None] = SimpleQueue()
        self._resumed = 0.0  # When a wait last ended: no copy behind it can have begun before.
        threading.Thread(target=_work_through, args=(self._batches,), name="stream", daemon=True).start()
        weakref.finalize(self, self._batches.put, None)

    def wait(self, event: HostEvent) -> None:
        if (latest := event.latest) and (latest.lock.locked() or latest.error):
            self.run(partial(self._resume_after, latest))

    def record(self, event: HostEvent) -> None:
        with self._lock:
            batch, self._issued, event.latest = self._issued, [], _Record()
            self._batches.put((batch, event.latest))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"A copy of {source.nbytes} bytes into {target.nbytes}.")
        issued = time.perf_counter()
        self.run(lambda: self._wire.copy(target, source, max(issued, self._resumed)))

    def run(self, work: Work) -> None:
        with self._lock:
            self._issued.append(work)

    def synchronize(self) -> None:
        self.record(event := HostEvent())
        event.synchronize()

    def _resume_after(self, record: _Record) -> None:
        record.wait()
        self._resumed = time.perf_counter()


def _work_through(batches: SimpleQueue[tuple[list[Work], _Record] | None]) -> None:
    error: Exception | None = None
    while item := batches.get():
        batch, record = item
        try:
            while batch and not error:  # As on a GPU, failed work spoils all that follows it.
                batch.pop(0)()
        except Exception as failure:
            error = failure
        batch.clear()
        record.error = error
        record.lock.release()


class _Clock(Stopwatch):
    def __init__(self, stream: Stream) -> None:
        self._run, self._began, self._seconds, self._bytes = stream.run, 0.0, 0.0, 0

    def start(self) -> None:
        self._run(self._start)

    def stop(self, size: int = 0) -> None:
        self._run(partial(self._stop, size))

    def read(self) -> tuple[float, int]:
        return self._seconds, self._bytes

    def _start(self) -> None:
        self._began = time.perf_counter()

    def _stop(self, size: int) -> None:
        self._seconds += time.perf_counter() - self._began
        self._bytes += size


class Emulated(Platform):
    name = "emulated"
    device = torch.device("cpu")
    device_name = "CPU"
    device_count = 64
    compute = CallerStream()
    attention_backends = PORTABLE_ATTENTION | {"_native_flash"}

    def __init__(self, index: int = 0, link_rate: float = 0) -> None:
        super().__init__(index)
        self.link_rate = link_rate
        self._wire, self._memory = _Wire(link_rate), CountedMemory()

    def stream(self) -> Stream:
        return ThreadStream(self._wire)

    def event(self) -> Event:
        return HostEvent()

    def pin(self, memory: torch.Tensor) -> Callable[[], None]:
        return lambda: None  # The copy thread can read any memory.

    def allocate(self, size: int) -> torch.Tensor:
        return self._memory.count(super().allocate(size)).zero_()  # So that the host is charged for it now.

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._memory.counting():
            return super().upload(tensor)

    def stopwatch(self, stream: Stream) -> Stopwatch:
        return _Clock(stream)

    def memory(self) -> Memory:
        return self._memory


class Cpu(Emulated):
    name = "cpu"
    can_offload = False
