"""What `/v1/models` says that a request may send, and what it gets by default."""

import math
from typing import Any

from diffusion_api.spec import Limits
from diffusion_worker.requests.capabilities import FileInput, Parameter
from diffusion_worker.requests.served_model import ListedModel, ModelTask, ServedModel
from diffusion_worker.requests.tasks import field_of
from diffusion_worker.requests.uploads import most_files

# The fields of a request that only some pipelines have an argument for.
_CONTROLS = (
    "prompt",
    "negative_prompt",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "num_frames",
)


def describe(model: ListedModel, created: int) -> dict[str, Any]:
    """The model's entry. Only the warm-up shows what it takes, so until then that is left out."""
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "diffusion-operator",
        "loras": [{"name": lora.name, "default": lora.default, "scale": lora.scale} for lora in model.loras],
    } | (_takes(model) if isinstance(model, ServedModel) else {})


def _takes(model: ServedModel) -> dict[str, Any]:
    capabilities = model.capabilities
    limits, only = model.serving.limits, capabilities.only_size
    pixels, longest = limits.max_pixels, limits.max_frames if capabilities.video else 1
    if capabilities.capacity:
        pixels, longest, _ = capabilities.capacity.offer(pixels, longest)
    card: dict[str, Any] = {
        "output": "video" if capabilities.video else "image",
        "known_model": capabilities.known.as_json if capabilities.known else None,
        "sizes": {
            "multiple_of": capabilities.size_step,
            "max_pixels": min(limits.max_pixels, pixels),
            "max_side": capabilities.largest_side,
            "only": only and str(only),
            "chosen_by_model": capabilities.chooses_size,
        },
        "tasks": {task: _task(ModelTask(model, task)) for task in capabilities.tasks},
    }
    if capabilities.video:
        most = min(filter(None, (limits.max_frames, capabilities.most_frames, longest)))
        frames = {"min": capabilities.min_frames, "max": most, "step": capabilities.frame_step}
        card |= {"frames": frames, "sound": capabilities.sound}
    return card


def _task(task: ModelTask) -> dict[str, Any]:
    capabilities, declared, inputs, defaults = task.capabilities, task.parameters, task.inputs, task.defaults
    image_route = "/v1/images/edits" if any(i.required for i in inputs.values()) else "/v1/images/generations"
    takes = {*declared, *(["prompt"] if capabilities.classes else ())}
    return {
        "route": "/v1/videos" if capabilities.video else image_route,
        "files": {field_of(key, task): _file(taken, task.limits) for key, taken in inputs.items()},
        "fields": [name for name in _CONTROLS if name in takes],
        "defaults": {name: each.as_json for name, each in defaults.items()},
        "default_sources": {name: each.source for name, each in defaults.items()},
        "extra_params": {
            name: _extra_param(each)
            for name, each in declared.items()
            if each.extra_kinds and name not in _CONTROLS
        },
    }


def _file(taken: FileInput, limits: Limits) -> dict[str, Any]:
    return {
        "argument": taken.argument,
        "type": taken.kind,
        "required": taken.required,
        "min": taken.least,
        "max": most_files(taken, limits),
    } | ({"sample_rate": taken.sound.rate} if taken.sound else {})


def _extra_param(parameter: Parameter) -> dict[str, Any]:
    described = {
        "types": sorted(parameter.extra_kinds),
        "default": _default(parameter),
        "required": parameter.required,
    }
    return described | ({"keys": list(parameter.fields)} if parameter.fields else {})


def _default(parameter: Parameter) -> Any:
    default = parameter.default
    return None if isinstance(default, float) and not math.isfinite(default) else default  # JSON has no inf.
