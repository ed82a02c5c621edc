"""The arguments of trials: runs whose output is discarded, for the warm-up and for measuring memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from diffusion_worker.media.values import Size
from diffusion_worker.pipelines.argument_names import BRIEFLY, UPSAMPLING, describe_parameters
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.dimensions import Dimensions
from diffusion_worker.pipelines.prompts import long_prompts
from diffusion_worker.requests.capabilities import argument_for

# A long prompt takes more memory if it is encoded in chunks, or by an encoder that does not pad.
_LONG_PROMPT = "a photograph of " * math.ceil(long_prompts.MAX_TOKENS / 3)
_USUAL_FRAME_RATE = 24
# Without these values, a pipeline works at a size of its own, however small the one that it is asked for.
RESIZING = {"use_resolution_binning": False, "_auto_resize": False, "min_generation_area": 1024}
_SEGMENT = "segment_frame_length"


@dataclass(frozen=True)
class Shape:
    """What a trial asks for besides its inputs. None leaves the choice to the pipeline."""

    size: Size | None
    frames: int | None
    steps: int | None = 2


def trial_arguments(
    form: CallForm, dimensions: Dimensions, params: Mapping[str, Any], shape: Shape
) -> dict[str, Any]:
    """The arguments of a plain request with this shape. `params` are those of serving.warmup."""
    declared = form.parameters()
    texts = [
        name
        for name, parameter in declared.items()
        if "str" in parameter.kinds
        and (
            parameter.required
            or ("prompt" not in declared and name.endswith("_prompt") and "neg" not in name)
        )
    ]
    wanted: dict[str, Any] = dict.fromkeys(("prompt", *texts), "a")
    if dimensions.classes:
        wanted["class_labels"] = [0]
    wanted["max_sequence_length"] = dimensions.trained_tokens
    if form.inputs:
        wanted["strength"] = 1.0
    if "control_mode" in declared and declared["control_mode"].required:
        wanted["control_mode"] = 0
    if shape.size:
        wanted |= RESIZING
    if UPSAMPLING in declared and declared[UPSAMPLING].default:
        wanted[UPSAMPLING] = BRIEFLY
    wanted |= {name: shape.steps for name in declared if name.endswith("_num_inference_steps")}
    for name in (name for name in declared if name.endswith("_num_inference_steps_list") and shape.steps):
        wanted[name] = [shape.steps] * dimensions.stages
    if _SEGMENT in declared and shape.frames:  # A short video would be padded to a whole segment.
        wanted[_SEGMENT] = min(shape.frames, declared[_SEGMENT].default)
    if "guidance_schedule" in declared and "guidance_schedule" not in params:
        wanted["guidance_scale"] = 2.0  # The default schedule suits only the default number of steps.
    wanted |= params
    width, height = shape.size or (None, None)
    wanted |= {
        "width": width,
        "height": height,
        "num_frames": shape.frames,
        "num_inference_steps": shape.steps,
    }
    taken = {*declared, *(Size._fields if form.takes_size else ())}
    arguments = {name: value for name, value in wanted.items() if name in taken and value is not None}
    default_frames = declared["num_frames"].default if "num_frames" in declared else None
    frames = shape.frames or default_frames or dimensions.trained_frames or few_frames(dimensions)
    rate = argument_for("frame_rate", describe_parameters(declared))
    fps = (rate and arguments.get(rate, declared[rate].default)) or dimensions.frame_rate or _USUAL_FRAME_RATE
    # A video pipeline that chooses its size from the shape of an image makes more pixels of a wide one.
    is_wide = "width" in declared and (rate or dimensions.frame_rate)
    canvas = shape.size or dimensions.trained_size or Size(768 if is_wide else 512, 512)
    return arguments | {arg.key: arg.blank(canvas, frames, fps) for arg in form.inputs}


def demanding_arguments(
    form: CallForm,
    dimensions: Dimensions,
    params: Mapping[str, Any],
    shape: Shape,
    images: int,
    guided: bool,
    true_cfg: bool,
) -> dict[str, Any]:
    """As `trial_arguments`, for the request that takes the most memory.

    `true_cfg` asks for a second pass through true_cfg_scale, which takes more only beside the first.
    """
    demanding = {
        "prompt": _LONG_PROMPT,
        "class_labels": [0] * images if dimensions.classes else None,
        "num_images_per_prompt": images,
        "batch_size": images,
        "guidance_scale": 2.0 if guided else None,  # Guidance may double the batch.
    }
    if true_cfg and "true_cfg_scale" in form.declared:
        demanding |= {"true_cfg_scale": 2.0, "negative_prompt": _LONG_PROMPT}
    demanding |= {
        name: form.declared[name].default for name in (*RESIZING, _SEGMENT) if name in form.declared
    }
    if form.chunks_prompts:  # The warm-up's own prompt may have fewer chunks.
        params = {name: value for name, value in params.items() if name != "prompt"}
    shape = replace(shape, steps=params.get("num_inference_steps", shape.steps))
    return trial_arguments(form, dimensions, {**demanding, **params}, shape)


def few_frames(dimensions: Dimensions) -> int:
    """The length of a short video."""
    return max(2 * dimensions.frame_step + 1, dimensions.min_frames)
