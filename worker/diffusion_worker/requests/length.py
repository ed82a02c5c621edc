"""Chooses a video's frame rate and its number of frames, which OpenAI's `seconds` may give."""

from collections.abc import Mapping
from typing import NamedTuple

from diffusion_worker.media.values import Size
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import argument_for
from diffusion_worker.requests.checks import check_limit
from diffusion_worker.requests.fields import Fields, check_num_frames
from diffusion_worker.requests.ignored_fields import ignore
from diffusion_worker.requests.schemas import VideoRequest
from diffusion_worker.requests.served_model import ModelTask

_MAX_FPS = 240


class FirstVideo(NamedTuple):
    """The uploaded video that gives the output its shape. If it is aligned, it gives the length too."""

    shape: Size | None  # None for one that is not stretched to the output.
    is_aligned: bool
    rate: float | None


class Length(NamedTuple):
    """How long a video is. Without a number of frames, an aligned video or else the pipeline chooses one."""

    frames: int | None
    rate: float | None  # The rate at which the video file plays. None for images.
    arguments: Mapping[str, float]
    warnings: tuple[str, ...]


def choose_length(fields: Fields, video: FirstVideo | None) -> Length:
    task, body = fields.task, fields.body
    arguments: dict[str, float] = {}
    warnings: list[str] = []
    frames, rate = None, None
    if isinstance(body, VideoRequest):
        own_rate = video.rate if video and video.is_aligned and 1 <= (video.rate or 0) <= _MAX_FPS else None
        rate, arguments = _frame_rate(body.fps, own_rate, fields, warnings)
        frames = body.num_frames
        if body.seconds and not frames:
            frames = _frames_for(body.seconds, rate, task)
        elif body.seconds and frames and abs(frames - body.seconds * rate) > task.capabilities.frame_step:
            reason = f"has no effect beside num_frames, which gives {frames / rate:g} seconds."
            warnings.append(ignore("seconds", reason, task))
    if not frames and not (video and video.is_aligned) and (default := task.defaults.get("num_frames")):
        check_limit("num_frames", default.value, task.limits.max_frames)
        frames = default.value if default.must_be_passed else None
    if frames:
        check_num_frames(frames, task)
        arguments["num_frames"] = frames
    elif rate and task.capabilities.chooses_length:
        arguments |= _within_the_limit(rate, fields)
    return Length(frames, rate, arguments, tuple(warnings))


def _frame_rate(
    fps: float | None, of_upload: float | None, fields: Fields, warnings: list[str]
) -> tuple[float, dict[str, float]]:
    """The video file's frame rate, and any argument that must be added to tell the pipeline of it."""
    name, given = argument_for("frame_rate", fields.task.parameters), fps or of_upload
    if name and name in fields.extra_params:
        if not 1 <= fields.arguments[name] <= _MAX_FPS:
            raise refuse(f"extra_params.{name}", f"must be from 1 to {_MAX_FPS}.")
        if not fields.task.capabilities.sound:
            return given or fields.arguments[name], {}
        if fps in (None, fields.arguments[name]):
            return fields.arguments[name], {}
        reason = "has no effect beside fps, since the sound must keep time with the frames."
        warnings.append(ignore(f"extra_params.{name}", reason, fields.task))
        return fps, {name: fps}
    default = fields.task.defaults["fps"]
    rate = given or default.value
    return rate, {name: rate} if name and (given or default.must_be_passed) else {}


def _within_the_limit(rate: float, fields: Fields) -> dict[str, float]:
    """The argument that keeps a length which the pipeline chooses within maxFrames, if it needs one."""
    task, most = fields.task, fields.task.limits.max_frames
    name = argument_for("longest", task.parameters)
    if not name or task.effective(fields.arguments, name) * rate <= most:
        return {}
    if name in fields.extra_params:
        limit = f"this deployment's limit of {most} frames at {rate:g} a second"
        raise refuse(
            f"extra_params.{name}", f"is above {limit}. Use {int(most / rate * 100) / 100:g} or less."
        )
    return {name: most / rate}


def _frames_for(seconds: float, rate: float, task: ModelTask) -> int:
    """The number of frames nearest to `seconds` that the model can make."""
    if "num_frames" not in task.parameters:
        raise refuse("seconds", "cannot be set, since this pipeline chooses the length. Leave it out.")
    step, most = task.capabilities.frame_step, task.limits.max_frames
    frames = max(round((seconds * rate - 1) / step), 0) * step + 1
    shortest = -((1 - task.capabilities.min_frames) // step) * step + 1
    if frames < shortest:
        raise refuse("seconds", f"must be at least {shortest / rate:.3g} for this model.")
    if (longest := task.capabilities.most_frames) and frames > longest:
        raise refuse("seconds", f"must be at most {int(longest / rate * 100) / 100:g} for this model.")
    # Models make 4 seconds at 16 frames a second as 65 frames. With a limit of 64, 61 will do.
    if frames > most >= seconds * rate and frames - step >= shortest:
        return frames - step
    if frames > most:
        raise refuse(
            "seconds",
            f"needs {frames} frames at {rate:g} a second, above this deployment's limit of {most}. "
            f"Ask for {int(most / rate * 100) / 100:g} or fewer.",
        )
    return frames
