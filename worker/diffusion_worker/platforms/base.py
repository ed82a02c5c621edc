"""What the engine needs of a device.

Streams and events follow CUDA's rules on every platform. A stream runs its work in order. `wait` holds
later work until the event's latest record *already issued* has happened, and does nothing if there is
none. Only `synchronize` blocks the host.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

import torch

from diffusion_api.reasons import Failure, Reason

# Larger registrations have hung nodes. No copy may span two, so a buffer comes in chunks.
PIN_CHUNK = 2**30

PORTABLE_ATTENTION = frozenset({"native", "_native_math"})


class PinError(Exception):
    """The driver would not pin host memory. The device is still usable."""


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def wait(self, event: Any) -> None: ...
    def record(self, event: Any) -> None: ...
    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None: ...
    def run(self, work: Callable[[], object]) -> None: ...  # The operators that `work` issues go here.
    def synchronize(self) -> None: ...


class Stopwatch:
    """Adds up a stream's time from each `start` to its `stop`, and the bytes moved in it. It never blocks.

    This one is for platforms that cannot tell, and stays at zero.
    """

    def start(self) -> None:
        pass

    def stop(self, size: int = 0) -> None:
        pass

    def read(self) -> tuple[float, int]:
        return 0, 0


class Memory(ABC):
    """The device memory that this process holds."""

    slack = 0  # For what an allocator loses to rounding, and for kernels that load later.

    @abstractmethod
    def limit(self, size: int | None) -> None:
        """From now on, an allocation that would take the tensors past `size` raises OutOfMemoryError."""

    @abstractmethod
    def held(self) -> int:
        """The bytes in tensors now."""

    @abstractmethod
    def take_peak(self) -> int:
        """The most bytes in tensors since the last call."""

    def context(self) -> int:
        """The bytes that the driver and its libraries hold for this process."""
        return 0

    def has_neighbours(self) -> bool:
        return False

    def counting(self) -> AbstractContextManager[object]:
        """Compute must run inside this."""
        return nullcontext()


class Platform(ABC):
    """One device, opened for one rank. A plug-in subclasses this or `TorchDevice`."""

    name: str
    device: torch.device
    device_name: str
    device_count: int
    compute: Stream  # The stream that torch's operators run on.

    can_offload = True
    attention_backends = PORTABLE_ATTENTION
    collective_backend = "gloo"
    visible_devices_variable: str | None = None
    host_growth = 0  # Host memory to leave for the libraries that load at the first kernels.

    def __init__(self, index: int = 0) -> None:
        """Open the device with this index, or raise."""
        self.index = index

    @abstractmethod
    def stream(self) -> Stream:
        """A new stream, which any thread may use."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def pin(self, memory: torch.Tensor) -> Callable[[], None]:
        """Page-lock a range of shared memory, and return what unlocks it. Raises PinError."""

    def allocate(self, size: int) -> torch.Tensor:
        """Device bytes. Work that is still queued on the compute stream may have last used them."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the device, ready for the compute stream."""
        return tensor.detach().to(self.device, copy=True)

    def pinned(self, size: int, undo: ExitStack) -> list[torch.Tensor]:
        """Exactly `size` pinned bytes, in chunks. torch's own allocator would round up to a power of two."""
        mapping = mmap.mmap(-1, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        return self.pin_in_place(torch.frombuffer(mapping, dtype=torch.uint8), undo)

    def pin_in_place(self, memory: torch.Tensor, undo: ExitStack) -> list[torch.Tensor]:
        """Pin all of a range of shared memory that starts on a page, or none of it."""
        # The tensor owns the mapping, and each release holds its chunk: unpinning comes before unmapping.
        chunks = list(memory.split(PIN_CHUNK))
        with ExitStack() as pins:
            for chunk in chunks:
                pins.callback(self.pin(chunk))
            undo.push(pins.pop_all())
        return chunks

    def stopwatch(self, stream: Stream) -> Stopwatch:
        return Stopwatch()

    def memory(self) -> Memory:
        message = f"Platform {self.name} cannot measure its memory. Remove accelerator.memoryBudget."
        raise Failure(Reason.NOT_IMPLEMENTED, message)

    def release_cached(self) -> None:  # noqa: B027
        """Give freed device memory back to the driver."""

    def check(self) -> None:  # noqa: B027
        """Wait for the device, and raise if it no longer works."""
