"""Decides whose fault an exception in a pipeline is: the worker's, the request's, or the pipeline's own."""

import dis
import logging
import re
import traceback

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker.platforms.errors import is_out_of_memory
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams

log = logging.getLogger(__name__)
# An error that is raised in one of these is a fault of the worker, whatever the arguments were.
OUR_MODULES = tuple(
    f"diffusion_worker.{name}"
    for name in ("offload", "platforms", "distributed", "host", "weights", "acceleration.tensor_parallel")
)
_LIBRARIES = ("diffusers", "transformers")
# Errors that no choice of arguments causes: a tensor was left without data, or on the wrong device.
_PLACEMENT_ERRORS = ("meta tensor", "device meta", "same device")
_DEVICE_ERRORS = re.compile("CUDA|cuDNN|CUDNN|BLAS|HIP|NCCL|[Gg]loo|allocate memory")
# The server has checked these in full, and most requests that set them are ordinary ones.
_CHECKED = ("strength",)
_SCHEDULING = ("flow_shift", "boundary_ratio")
_FIELDS = {"width": "size", "height": "size", "mask_image": "mask"}  # Where a request has another name.
_REJECTED = "ArgumentRejected"


def library_frames(error: BaseException) -> list[tuple[str, int]]:
    """The module and the line of each frame of diffusers and transformers, from the outermost inwards."""
    return [frame for frame in _frames(error) if frame[0].startswith(_LIBRARIES)]


def is_ours(error: BaseException) -> bool:
    """Whether the way in which the worker holds the models caused it."""
    frames = _frames(error)
    ours = frames and frames[-1][0].startswith(OUR_MODULES) and not isinstance(error, TypeError)
    return bool(ours) or any(words in str(error) for words in _PLACEMENT_ERRORS)


def to_request_error(error: Exception, params: RequestParams) -> RequestError:
    """The reply to a request that failed with this exception."""
    if is_out_of_memory(error):
        message = "The device's memory ran out. Ask for a smaller size, or fewer images or frames."
        return RequestError(500, message, "size", Reason.DEVICE_OUT_OF_MEMORY.value)
    text = describe(error)[:1000]
    if isinstance(error, Failure | MemoryError | OSError) or _DEVICE_ERRORS.search(text) or is_ours(error):
        log.error("The cause lies in the worker: %s", text)  # It may name paths, so no client gets it.
        return RequestError(500, f"The worker failed with {type(error).__name__}.", code="GenerationFailed")
    if library_frames(error):
        if _is_rejection(error) and (param := _field_named_in(str(error), params)):
            return RequestError(400, f"The pipeline rejected {param}. {text}", param, _REJECTED)
        if refusal := on_unusual_arguments(params, text):
            return refusal
        if _is_rejection(error):
            return RequestError(400, f"The pipeline rejected its arguments. {text}", code=_REJECTED)
    return RequestError(500, f"The pipeline failed: {text}", code="GenerationFailed")


def on_unusual_arguments(params: RequestParams, text: str) -> RequestError | None:
    """A 400 that names what the request sent and the warm-up did not, if anything. `text` is the error."""
    param: str | None
    if suspects := [name for name in params.extra_params if name not in _CHECKED]:
        named = [name for name in suspects if name in text] or suspects
        param = f"extra_params.{named[0]}" if len(named) == 1 else "extra_params"
        advice = f"Change {' or '.join(named)} in extra_params, or leave it out."
    elif param := next((name for name in _SCHEDULING if name in params.settings), None):
        advice = f"Change {param}, or leave it out."
    elif params.arguments.get("prompt") == "":
        param, advice = "prompt", "Send a prompt that is not empty."
    else:
        return None
    return RequestError(400, f"The pipeline failed with these arguments. {advice} {text}", param, _REJECTED)


def _field_named_in(message: str, params: RequestParams) -> str | None:
    """The first of the request's fields that diffusers quotes, unless it quotes one of extra_params too."""
    named = [name for name in re.findall(r"`(\w+)", message) if name in params.arguments]
    if not named or any(name in message for name in params.extra_params):
        return None
    return _FIELDS.get(named[0], named[0])


def _frames(error: BaseException) -> list[tuple[str, int]]:
    return [
        (module, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (module := frame.f_globals.get("__name__", "")).startswith((*_LIBRARIES, *OUR_MODULES))
        and frame.f_code.co_name != "__torch_dispatch__"
    ]


def _is_rejection(error: Exception) -> bool:
    return isinstance(error, ValueError) and is_deliberate(error)


def is_deliberate(error: Exception) -> bool:
    """Whether diffusers raised it on purpose, with a `raise` of its own."""
    trace = error.__traceback__
    assert trace
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    raised = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    in_diffusers = frame.f_globals.get("__name__", "").startswith("diffusers")
    return raised and bool(in_diffusers)
