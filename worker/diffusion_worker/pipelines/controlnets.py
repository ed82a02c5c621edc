"""What a pipeline's ControlNets ask of a call: a mode for a union model, and a value for each of several."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.media_inputs import Input
from diffusion_worker.requests.capabilities import Parameter
from diffusion_worker.weights import libraries


def with_mode(declared: Mapping[str, Parameter], pipeline: Any) -> dict[str, Parameter]:
    """The arguments, of which control_mode is required and bounded if the ControlNet is a union model."""
    if "control_mode" in declared and (count := modes(pipeline)):
        return {**declared, "control_mode": replace(declared["control_mode"], required=True, choices=count)}
    return dict(declared)


def with_copies(inputs: list[Input], pipeline: Any) -> list[Input]:
    """The inputs, of which every control model takes one of its own."""
    if not (count := _models(pipeline)):
        return inputs
    named = (arg for arg in inputs if arg.media.name.startswith(("control", "conditioning")))
    controls = [arg for arg in named if not arg.media.is_mask]
    controls = controls or [arg for arg in inputs if arg.key == "image"]
    return [replace(arg, copies=count) if arg in controls else arg for arg in inputs]


def with_lists(arguments: Mapping[str, Any], form: CallForm) -> dict[str, Any]:
    """The arguments, with a scale and a mode for each control model."""
    own = dict(arguments)
    if count := _models(form.pipeline):
        for name in (name for name in form.declared if name.endswith("conditioning_scale")):
            scale = own.get(name, form.declared[name].default)
            if isinstance(scale, int | float):
                own[name] = [float(scale)] * count
        if isinstance(mode := own.get("control_mode"), int):
            own["control_mode"] = [mode] * count
    return own


def modes(pipeline: Any) -> int:
    """How many kinds of control image its union ControlNets tell apart, or 0 if it has none."""
    controlnet = getattr(pipeline, "controlnet", None)
    configs = [getattr(model, "config", {}) for model in getattr(controlnet, "nets", [controlnet])]
    counts = (config.get("num_mode") or config.get("num_control_type") for config in configs)
    return int(min(filter(None, counts), default=0))


def _models(pipeline: Any) -> int:
    """How many models a component such as MultiControlNetModel holds, or 0 if there is no such component."""
    containers = (part for part in pipeline.components.values() if libraries.is_model_container(type(part)))
    return next((len(next(container.children())) for container in containers), 0)
