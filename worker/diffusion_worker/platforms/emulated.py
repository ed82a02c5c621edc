"""The CPU, as itself and as a stand-in for a GPU.

`emulated` computes on the calling thread, from memory of its own that a real copy thread fills at
`link_rate`. It keeps CUDA's rules for streams and events, so a missing wait shows here as it would there.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from diffusion_worker.platforms.base import PORTABLE_ATTENTION, Event, Platform, Stream


class HostEvent:
    def __init__(self) -> None:
        self.latest: Future[None] | None = None  # None: there is nothing to wait for.

    def synchronize(self) -> None:
        if latest := self.latest:
            latest.result()


class CallerStream:
    """Work runs as it is issued, so a record has happened at once and a wait blocks the caller."""

    def wait(self, event: HostEvent) -> None:
        event.synchronize()

    def record(self, event: HostEvent) -> None:
        event.latest = None

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def synchronize(self) -> None:
        pass


class ThreadStream:
    def __init__(self, link_rate: float) -> None:
        self._thread = ThreadPoolExecutor(1, "link")
        self._rate = link_rate
        self._idle_at = 0.0
        self._error: BaseException | None = None

    def wait(self, event: HostEvent) -> None:
        if (latest := event.latest) and not latest.done():
            self._thread.submit(latest.result)

    def record(self, event: HostEvent) -> None:
        event.latest = self._thread.submit(self._raise_any)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._thread.submit(self._copy, target, source, time.perf_counter())

    def synchronize(self) -> None:
        self._thread.submit(self._raise_any).result()

    def _raise_any(self) -> None:
        if self._error:  # As on a GPU, a failed copy spoils all that follows it.
            raise self._error

    def _copy(self, target: torch.Tensor, source: torch.Tensor, issued: float) -> None:
        try:
            # numpy copies on this thread alone, as a DMA engine would; torch would take the compute cores.
            target.numpy()[:] = source.numpy()
        except Exception as error:
            self._error = error
        if self._rate:
            # Counted from when the link fell idle, so that a late wake-up is not paid for twice.
            self._idle_at = max(self._idle_at, issued) + source.nbytes / self._rate
            time.sleep(max(0, self._idle_at - time.perf_counter()))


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

    def stream(self) -> Stream:
        return ThreadStream(self.link_rate)

    def event(self) -> Event:
        return HostEvent()

    def pin(self, memory: torch.Tensor) -> Callable[[], None]:
        return lambda: None  # The copy thread can read any memory.


class Cpu(Emulated):
    name = "cpu"
    can_offload = False
