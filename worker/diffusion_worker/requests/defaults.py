"""What a request gets for a field that it leaves out, and where that comes from.

`serving.defaults` wins over the table of known models, and that over the pipeline's own default. The server,
the memory budget and `diffusionctl plan` all ask here. The supervisor imports this, so it must not import
torch.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from diffusion_api.spec import Limits, Serving
from diffusion_worker.media.values import Size
from diffusion_worker.requests.capabilities import ModelSettings, PipelineCapabilities, argument_for
from diffusion_worker.requests.checks import Parameters, check_frames, check_limit, check_size, passes

Source = Literal["serving.defaults", "model", "pipeline", "fallback"]
_ARGUMENTS = (
    "prompt",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "guidance_scale_2",
    "true_cfg_scale",
    "num_frames",
)
_USUAL_FRAME_RATE = 16
# A resource that asks for so few steps has a distillation, perhaps in a LoRA, that guidance would spoil.
_FEW_STEPS = 8


class Default(NamedTuple):
    """The value of one field. That of `size` is a Size."""

    value: Any
    source: Source

    @property
    def must_be_passed(self) -> bool:
        """Whether the pipeline would use another value if it were given none."""
        return self.source in ("serving.defaults", "model")

    @property
    def as_json(self) -> Any:
        return str(self.value) if isinstance(self.value, Size) else self.value


def defaults_for(
    serving: Serving, capabilities: PipelineCapabilities, declared: Parameters
) -> dict[str, Default]:
    """The defaults of one task, by the request's field. One that only the pipeline's code knows is absent."""
    given = serving.defaults
    of_spec = {
        "num_inference_steps": given.steps,
        capabilities.guidance_argument: given.guidance,
        "size": given.size and Size.parse(given.size),
        "num_frames": given.frames,
        "fps": given.fps,
    }
    of_pipeline = {name: declared[name].default for name in _ARGUMENTS if name in declared}
    of_pipeline["size"] = capabilities.default_size
    of_pipeline["fps"] = capabilities.frame_rate
    if capabilities.video and (rate := argument_for("frame_rate", declared)):
        of_pipeline["fps"] = declared[rate].default or None
    layers: dict[Source, Mapping[str, Any]] = {
        "fallback": {"fps": _USUAL_FRAME_RATE if capabilities.video else None},
        "pipeline": of_pipeline,
        "model": _of_model(serving, capabilities, declared),
        "serving.defaults": of_spec,
    }
    return {
        name: Default(value, source)
        for source, values in layers.items()
        for name, value in values.items()
        if value is not None
    }


def guides(defaults: Mapping[str, Default]) -> bool:
    """Whether a request that leaves its guidance to these defaults has any."""
    return asks_for_guidance({name: each.value for name, each in defaults.items()})


def asks_for_guidance(arguments: Mapping[str, Any]) -> bool:
    """False if these arguments, with the pipeline's defaults among them, turn guidance off."""
    if "true_cfg_scale" in arguments and arguments.get("negative_prompt") is None:
        return False
    scale = arguments.get("true_cfg_scale", arguments.get("guidance_scale"))
    return not isinstance(scale, int | float) or scale > 1


def _of_model(serving: Serving, capabilities: PipelineCapabilities, declared: Parameters) -> dict[str, Any]:
    """The values of the model's row that this deployment can use. The others are left to the pipeline."""
    known, given, limits = capabilities.known, serving.defaults, serving.limits
    row = known.settings if known else ModelSettings()
    arguments: dict[str, Any] = dict(row.arguments)
    if row.steps and passes(check_limit, "steps", row.steps, limits.max_steps):
        arguments["num_inference_steps"] = row.steps
    if row.frames and "num_frames" in declared:
        arguments["num_frames"] = _frames_within(
            row.frames, declared["num_frames"].default, limits, capabilities
        )
    has_few_steps = known and not known.distilled and (given.steps or math.inf) <= _FEW_STEPS
    if given.guidance is not None:
        arguments["negative_prompt"] = row.negative_prompt
    elif row.guidance is not None and not has_few_steps:
        arguments |= {
            capabilities.guidance_argument: row.guidance,
            "guidance_scale_2": row.guidance_2,
            "negative_prompt": row.negative_prompt,
        }
    values = {name: value for name, value in arguments.items() if name in declared}
    if row.size and "width" in declared:
        own = capabilities.default_size or [declared[name].default or 0 for name in Size._fields]
        values["size"] = _size_within(Size.parse(row.size), math.prod(own), limits, capabilities)
    return values | {"fps": row.fps}


def _frames_within(
    frames: int, own: int | None, limits: Limits, capabilities: PipelineCapabilities
) -> int | None:
    """A row's length, cut to the limit unless the pipeline's `own` default is within that."""
    if frames > limits.max_frames and not 0 < (own or 0) <= limits.max_frames:
        frames = limits.max_frames - (limits.max_frames - 1) % capabilities.frame_step
    return frames if passes(check_frames, frames, limits, capabilities) else None


def _size_within(
    size: Size, own_pixels: int, limits: Limits, capabilities: PipelineCapabilities
) -> Size | None:
    """A row's size, scaled down to the limit unless the pipeline's own default is within that."""
    if math.prod(size) > limits.max_pixels and not 0 < own_pixels <= limits.max_pixels:
        step, area = capabilities.size_step, math.prod(size)
        size = Size(
            *(max(1, math.isqrt(side**2 * limits.max_pixels // area) // step) * step for side in size)
        )
    return size if passes(check_size, size, limits, capabilities) else None
