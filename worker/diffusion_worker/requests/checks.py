"""Checks sizes, lengths and guidance against `serving.limits` and against what the pipeline can make.

The server checks each request with these, and the supervisor and the preflight check `serving.defaults`.
The supervisor imports this module, so it must not import torch.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Limits, Serving
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import RequestError, refuse
from diffusion_worker.requests.capabilities import Parameter, PipelineCapabilities

Parameters = Mapping[str, Parameter]


def check_defaults(serving: Serving, capabilities: PipelineCapabilities) -> None:
    """Raise a Failure if no request could use one of `serving.defaults`.

    That stops the worker at start-up, instead of failing every request that relies on the default.
    """
    defaults, declared = serving.defaults, next(iter(capabilities.tasks.values()))
    try:
        if defaults.size:
            check_size(parse_size(defaults.size), serving.limits, capabilities)
        if defaults.steps:
            check_limit("steps", defaults.steps, serving.limits.max_steps)
        if defaults.guidance is not None:
            _check_guidance(defaults.guidance, capabilities, declared)
        if (defaults.frames or defaults.fps) and not capabilities.video:
            raise refuse("frames" if defaults.frames else "fps", "is for video, and this model makes images.")
        if defaults.fps:
            check_frame_rate(defaults.fps, capabilities)
        if defaults.frames:
            check_frames(defaults.frames, serving.limits, capabilities)
    except RequestError as error:
        raise Failure(Reason.INVALID_DEFAULT, f"In serving.defaults, {error.message}") from None


def custom_schedule(arguments: Mapping[str, Any]) -> list[float] | None:
    """The noise levels that take the place of a number of steps, if the arguments give any."""
    schedule = arguments.get("sigmas") or arguments.get("timesteps")
    return schedule if isinstance(schedule, list) else None


def passes(check: Callable[..., None], *arguments: Any) -> bool:
    """Whether one of the checks below accepts these arguments."""
    try:
        check(*arguments)
    except RequestError:
        return False
    return True


def check_limit(param: str, value: float, most: int) -> None:
    if value > most:
        raise refuse(param, f"is {value}, above this deployment's limit of {most}.")


def parse_size(text: str | None) -> Size:
    if not (match := re.fullmatch("([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", text or "")):
        raise refuse("size", "must be WIDTHxHEIGHT, such as 1024x1024.")
    return Size.parse(match[0])


def check_size(size: Size, limits: Limits, capabilities: PipelineCapabilities) -> None:
    asked, step = str(size), capabilities.size_step
    if capabilities.chooses_size:
        raise refuse("size", "is chosen by this model from the shape of input_reference. Leave it out.")
    if math.prod(size) > limits.max_pixels:
        raise refuse("size", f"{asked} is above this deployment's limit of {limits.max_pixels} pixels.")
    if capabilities.largest_side and max(size) > capabilities.largest_side:
        raise refuse("size", f"{asked} cannot be made: no side may be above {capabilities.largest_side}.")
    if only := capabilities.only_size:
        if size != only:
            raise refuse("size", f"{asked} cannot be made: this model makes only {only}.")
    elif size[0] % step or size[1] % step:
        nearest = "x".join(str(max(step, round(side / step) * step)) for side in size)
        raise refuse(
            "size", f"{asked} cannot be made: each side must be a multiple of {step}. Try {nearest}."
        )


def check_frames(frames: int, limits: Limits, capabilities: PipelineCapabilities) -> None:
    check_limit("num_frames", frames, limits.max_frames)
    if capabilities.most_frames and frames > capabilities.most_frames:
        raise refuse("num_frames", f"must be at most {capabilities.most_frames} for this model.")
    if frames < capabilities.min_frames:
        raise refuse("num_frames", f"must be at least {capabilities.min_frames} for this model.")
    if spare := (frames - 1) % capabilities.frame_step:
        step = capabilities.frame_step
        raise refuse("num_frames", f"must be one more than a multiple of {step}. Try {frames - spare}.")


def check_frame_rate(rate: float, capabilities: PipelineCapabilities) -> None:
    """At another rate, the frames would not keep time with their sound."""
    if (own := capabilities.frame_rate) and rate != own:
        raise refuse(
            "fps", f"must be {own:g}, the only rate that this model makes its sound for. Leave it out."
        )


def _check_guidance(scale: float, capabilities: PipelineCapabilities, declared: Parameters) -> None:
    if capabilities.guidance_argument == "true_cfg_scale":
        return
    if "guidance_scale" not in declared:
        raise refuse("guidance_scale", "is no argument of this pipeline. Leave it out.")
    # A scale of 1 or less asks for no guidance, which is what such a model gives anyway.
    if capabilities.ignores_guidance and scale > 1 and scale != declared["guidance_scale"].default:
        message = "is ignored by this distilled model. Use true_cfg_scale with a negative_prompt."
        raise refuse("guidance_scale", message)
