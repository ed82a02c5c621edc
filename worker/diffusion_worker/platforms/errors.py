"""Recognises the errors of a device that torch gives no type of their own."""

import re

import torch

_OUT_OF_MEMORY = (
    # On a MIG slice, the allocator's call to NVML fails while it words its own error.
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    # The driver and its libraries also allocate for themselves, outside torch's allocator.
    "error: out of memory",
    "BLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_GLOO_TRANSPORT = re.compile(r"\[[^\]]*gloo/transport/")  # Gloo's message begins with its source file.


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that the device's memory ran out. Use this instead of testing for a type."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def is_broken_collective(error: BaseException) -> bool:
    """Whether a collective failed in its transport, as when a peer has died. No later one can work."""
    if isinstance(error, torch.distributed.DistError):
        return not is_out_of_memory(error)
    return isinstance(error, RuntimeError) and bool(_GLOO_TRANSPORT.match(str(error)))
