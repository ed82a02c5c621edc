"""NVIDIA and AMD GPUs. torch drives both as `cuda`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

import torch

from diffusion_worker.platforms.base import PORTABLE_ATTENTION, PinError, Platform
from diffusion_worker.platforms.torch_device import TorchDevice

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every context, whichever thread asks.
_GPU_ATTENTION = PORTABLE_ATTENTION | {"_native_efficient", "_native_flash", "flash", "flash_varlen", "flex"}


class Cuda(TorchDevice):
    name = device_type = "cuda"
    attention_backends = _GPU_ATTENTION | {"_native_cudnn", "_flash_3", "sage", "sage_varlen", "xformers"}
    collective_backend = "nccl"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    event_options: Mapping[str, bool] = {"blocking": True}  # Otherwise the feeder spins while it waits.

    def build_problem(self) -> str | None:
        return None if torch.version.cuda else "this torch was built without CUDA"

    def pinned(self, size: int, undo: ExitStack) -> list[torch.Tensor]:
        return Platform.pinned(self, size, undo)

    def pin(self, memory: torch.Tensor) -> Callable[[], None]:
        runtime = self.module.cudart()
        self._settle(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))
        return lambda: self._settle(runtime.cudaHostUnregister(memory.data_ptr()))

    def _settle(self, status: object) -> None:
        runtime = self.module.cudart()
        if status == runtime.cudaError.success:
            return
        # The error stays pending in this thread and would fail the next kernel. torch does not expose
        # cudaGetLastError, but calls it after every launch: so launch one.
        with suppress(RuntimeError):
            torch.ones(1, device=self.device)
        raise PinError(runtime.cudaGetErrorString(status))


class Rocm(Cuda):
    name = "rocm"
    attention_backends = _GPU_ATTENTION
    visible_devices_variable = "HIP_VISIBLE_DEVICES"

    def build_problem(self) -> str | None:
        return None if torch.version.hip else "this torch was built without ROCm"
