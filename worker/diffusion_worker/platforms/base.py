"""What the engine needs of a device.

Streams and events follow CUDA's rules on every platform. A stream runs its work in order. `wait` holds
later work until the event's latest record *already issued* has happened, and does nothing if there is
none. Only `synchronize` blocks the host.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch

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
    def synchronize(self) -> None: ...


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
        # The tensor owns the mapping, and each release holds its chunk: unpinning comes before unmapping.
        chunks = list(torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8).split(PIN_CHUNK))
        with ExitStack() as pins:
            for chunk in chunks:
                pins.callback(self.pin(chunk))
            undo.push(pins.pop_all())
        return chunks

    def release_cached(self) -> None:  # noqa: B027
        """Give freed device memory back to the driver."""

    def check(self) -> None:  # noqa: B027
        """Wait for the device, and raise if it no longer works."""
