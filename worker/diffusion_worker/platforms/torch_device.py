"""Any accelerator that has a torch device module, such as torch.cuda or torch.xpu."""

import importlib
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.platforms.base import (
    PIN_CHUNK,
    PORTABLE_ATTENTION,
    Event,
    Memory,
    PinError,
    Platform,
    Stopwatch,
    Stream,
)
from diffusion_worker.platforms.device_meters import AllocatorMemory, EventStopwatch

_OLD_DRIVER = (
    "too old",
    "driver version is insufficient",
    "forward compatibility",
    "unsupported display driver",
)
_SMALLEST_CHUNK = 2**20


class DeviceStream:
    """A torch stream behind the `Stream` interface. Any thread may use it."""

    def __init__(self, module: Any, stream: Any, index: int) -> None:
        self._module, self._stream, self._index = module, stream, index

    def wait(self, event: Any) -> None:
        self._stream.wait_event(event)

    def record(self, event: Any) -> None:
        self._stream.record_event(event)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self.run(lambda: target.copy_(source, non_blocking=True))

    def run(self, work: Callable[[], object]) -> None:
        # A new thread is on device 0, and leaving the block below would open a context there.
        self._module.set_device(self._index)
        with self._module.stream(self._stream):
            work()

    def synchronize(self) -> None:
        self._stream.synchronize()


class TorchDevice(Platform):
    """A platform that drives its device through `torch.<device_type>`."""

    device_type: str
    package: str | None = None  # What must be imported before torch knows the device.
    event_options: Mapping[str, bool] = {}
    host_growth = 2**30
    _memory: Memory | None = None

    def __init__(self, index: int = 0) -> None:
        super().__init__(index)
        self.module = self._open(index)
        self.device = torch.device(self.device_type, index)
        self.module.set_device(index)
        self.device_name = self.module.get_device_name(index)
        self.compute = DeviceStream(self.module, self.module.current_stream(self.device), index)

    def build_problem(self) -> str | None:
        """Why this torch cannot drive the device, whatever the node has."""
        return None

    def check_kernels(self, module: Any, index: int) -> None:
        """Raise a Failure if this torch has no kernels for the device, which has just been opened."""

    def _open(self, index: int) -> Any:
        # torch reports a missing or old driver only in a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            problem = self.build_problem()
            try:
                if self.package:
                    importlib.import_module(self.package)
                module = getattr(torch, self.device_type)
                self.device_count = module.device_count() if not problem and module.is_available() else 0
                if index < self.device_count:
                    module.init()
                    self.check_kernels(module, index)
                    return module
                problem = problem or f"{self.device_count} devices are visible"
            except (ImportError, AttributeError, RuntimeError) as error:
                problem = describe(error)
        facts = [problem, *(str(warning.message) for warning in caught)]
        if (variable := self.visible_devices_variable) and variable in os.environ:
            facts.append(f"{variable}={os.environ[variable]!r}")
        text = "; ".join(facts)
        old = any(words in text for words in _OLD_DRIVER)
        message = f"torch {torch.__version__} cannot open {self.name} device {index}: {text}."
        raise Failure(Reason.DRIVER_TOO_OLD if old else Reason.ACCELERATOR_MISSING, message)

    def stream(self) -> Stream:
        return DeviceStream(self.module, self.module.Stream(self.device), self.index)

    def enter_thread(self) -> None:
        self.module.set_device(self.index)

    def event(self) -> Event:
        event = self.module.Event(**self.event_options)
        self.compute.record(event)  # The driver's event is made at the first record.
        return event  # type: ignore[no-any-return]

    def pin(self, memory: torch.Tensor) -> Callable[[], None]:
        raise PinError(f"torch cannot pin existing memory for {self.name}")

    def pinned(self, size: int, undo: ExitStack) -> list[torch.Tensor]:
        """Pinned memory from torch's allocator. Large chunks are powers of two, to avoid its rounding."""
        chunks = []
        while size > 0:
            length = size if size < _SMALLEST_CHUNK else min(PIN_CHUNK, 1 << (size.bit_length() - 1))
            try:
                chunks.append(torch.empty(length, dtype=torch.uint8, pin_memory=True))
            except RuntimeError as error:
                raise PinError(describe(error)) from error
            size -= length
        return chunks

    def stopwatch(self, stream: Stream) -> Stopwatch:
        return EventStopwatch(stream, lambda: self.module.Event(enable_timing=True))

    def memory(self) -> Memory:
        self._memory = self._memory or AllocatorMemory(self.module, self.index)
        return self._memory

    def connecting(self) -> AbstractContextManager[object]:
        return self._memory.connecting() if isinstance(self._memory, AllocatorMemory) else nullcontext()

    def release_cached(self) -> None:
        self.module.empty_cache()

    def check(self) -> None:
        self.module.synchronize(self.device)


class Xpu(TorchDevice):
    """An Intel GPU."""

    name = device_type = "xpu"
    collective_backend = "xccl"
    visible_devices_variable = "ZE_AFFINITY_MASK"


class Npu(TorchDevice):
    """A Huawei Ascend NPU, through the torch_npu package."""

    name = device_type = "npu"
    package = "torch_npu"
    attention_backends = PORTABLE_ATTENTION | {"_native_npu"}
    collective_backend = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"


class Musa(TorchDevice):
    """A Moore Threads GPU, through the torch_musa package."""

    name = device_type = "musa"
    package = "torch_musa"
    collective_backend = "mccl"
    visible_devices_variable = "MUSA_VISIBLE_DEVICES"
