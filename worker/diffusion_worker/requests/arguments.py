"""The last stage of a request: checks the arguments that are wrong only in combination."""

import math
from collections.abc import Mapping
from typing import Any

from diffusion_worker.request_error import RequestError, refuse
from diffusion_worker.requests.capabilities import argument_for
from diffusion_worker.requests.served_model import ModelTask

Arguments = Mapping[str, Any]


def check_combination(arguments: Arguments, task: ModelTask, has_uploads: bool) -> None:
    if has_uploads:
        _check_strength(arguments, task)
    _check_key_frames(arguments, task)
    _check_conditions(arguments, task)
    _check_references(arguments, task)
    files = {taken.argument: arguments[key] for key, taken in task.inputs.items() if key in arguments}
    for name, parameter in task.parameters.items():
        if not parameter.is_read({**arguments, **files}):
            if name in arguments and parameter.extra_kinds:
                needed = " or ".join(sorted(parameter.needs))
                raise refuse(f"extra_params.{name}", f"has no effect without {needed}. Leave it out.")
        elif parameter.required and name not in arguments:
            raise refuse(f"extra_params.{name}", "is required by this model.")


def _check_strength(arguments: Arguments, task: ModelTask) -> None:
    """With less than one step, most pipelines fail, and the rest change the image far more than was asked."""
    name = argument_for("share_of_steps", task.parameters)
    if not name or "num_inference_steps" not in task.parameters or "denoising_start" in arguments:
        return
    strength, steps = task.effective(arguments, name), task.steps(arguments)
    if not isinstance(strength, int | float) or not steps or steps * strength >= 1:
        return
    given = f"{name} is {strength:g}" + ("" if name in arguments else " by default")
    advice = f"Set extra_params.{name} to at least {math.ceil(100 / steps) / 100:g}"
    if strength >= 0.01:
        advice += f", or num_inference_steps to at least {math.ceil(1 / strength)}"
    message = f"{given}, which leaves less than one of the {steps} steps to run. {advice}."
    raise RequestError(400, message, f"extra_params.{name}")


def _check_key_frames(arguments: Arguments, task: ModelTask) -> None:
    """On a GPU, an index past the end is fatal."""
    if indices := arguments.get("controlnet_frame_indices"):
        length, count = task.effective(arguments, "num_frames"), len(arguments["conditioning_frames"])
        if len(indices) > count or not all(-length <= index < length for index in indices):
            text = f"must give each of conditioning_frames a position below {length}."
            raise refuse("extra_params.controlnet_frame_indices", text)


def _check_conditions(arguments: Arguments, task: ModelTask) -> None:
    """Check the position and other settings that extra_params gives for each condition."""
    for key, taken in task.inputs.items():
        if taken.kind != "condition" or taken.argument not in arguments:
            continue
        param, settings = f"extra_params.{taken.argument}", arguments[taken.argument]
        if len(settings) != (count := len(arguments.get(key, ()))):
            raise refuse(param, f"must have one object for each file in {taken.argument}, which has {count}.")
        if frames := arguments.get("num_frames"):  # A pipeline skips a condition that lies past the end.
            latent_frames = (frames - 1) // task.capabilities.frame_step + 1
            for name, end in (("frame_index", frames), ("index", latent_frames)):
                if any(each.get(name, 0) >= end for each in settings):
                    raise refuse(param, f"has a {name} past the end of the video. It must be below {end}.")


def _check_references(arguments: Arguments, task: ModelTask) -> None:
    for key, taken in task.inputs.items():
        if taken.takes_latent_frames and key in arguments and "num_frames" in arguments:
            least = (len(arguments[key]) - 1) * task.capabilities.frame_step + 1
            if arguments["num_frames"] < least:
                raise refuse("num_frames", f"must be at least {least} for {len(arguments[key])} references.")
