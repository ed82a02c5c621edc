"""Chooses a request's task from the inputs that it carries, and checks that the model takes just those.

A key names an input, as in `PipelineCapabilities.inputs`.
"""

from collections.abc import Collection

from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import PipelineCapabilities, Task
from diffusion_worker.requests.schemas import GenerationBody, VideoRequest
from diffusion_worker.requests.served_model import ModelTask, ServedModel


def task_for(keys: Collection[str]) -> Task:
    return "inpaint" if "mask_image" in keys else "edit" if "image" in keys else "generate"


def possible_tasks(body: GenerationBody, keys: Collection[str], model: ServedModel) -> list[ModelTask]:
    """The task that these inputs ask for, and then inpainting if a hole in the image may be the mask."""
    capabilities = model.capabilities
    if capabilities.video != isinstance(body, VideoRequest):
        made, route = ("video", "/v1/videos") if capabilities.video else ("images", "/v1/images/generations")
        raise refuse("model", f"makes {made}. Use {route}.")
    asked = task_for(keys)
    names: list[Task] = [asked]
    if asked == "edit" and not capabilities.video and set(keys) <= set(capabilities.inputs.get(asked, keys)):
        names.append("inpaint")
    if tasks := [ModelTask(model, name) for name in names if name in capabilities.tasks]:
        return tasks
    image = _image_field(capabilities)
    if asked == "generate":
        advice = "" if capabilities.video else " Use /v1/images/edits."
        raise refuse(image, f"is required by this model.{advice}")
    if asked == "edit" and "inpaint" in capabilities.tasks:
        raise refuse("mask", "is required by this model.")
    unusable = "mask" if "edit" in capabilities.tasks else image
    raise refuse(unusable, "cannot be used by this model. Leave it out.")


def check_inputs(body: GenerationBody, keys: Collection[str], task: ModelTask) -> None:
    """Refuse inputs that the task lacks or would ignore. A hole may yet give it its mask."""
    for key, taken in task.inputs.items():
        if taken.required and key not in keys and key != "mask_image":
            advice = "Send it as a file in a multipart form."
            raise refuse(field_of(key, task), f"is required by this model. {advice}")
        given = (other for other in task.inputs if other in keys) if key in keys else ()
        for other in (other for other in given if task.inputs[other].argument in taken.excludes):
            raise refuse(
                field_of(key, task),
                f"cannot be used together with {field_of(other, task)}. Send one of them.",
            )
        default_mode = taken.needs_mode and task.parameters["mode"].default
        if key in keys and default_mode and body.extra_params.get("mode", default_mode) == default_mode:
            advice = "Set another in extra_params.mode."
            raise refuse(field_of(key, task), f"is ignored in the mode {default_mode}. {advice}")
    for key in (key for key in keys if key not in task.inputs):
        field = next(each[key].argument for each in task.capabilities.inputs.values() if key in each)
        advice = "/v1/models lists the files that go together."
        raise refuse(field, f"cannot be used by this model with the request's other files. {advice}")


def field_of(key: str, task: ModelTask) -> str:
    """The usual name of an input's file field. The name of the pipeline's argument works too."""
    usual = {"image": _image_field(task.capabilities), "mask_image": "mask"}
    return usual.get(key, task.inputs[key].argument)


def _image_field(capabilities: PipelineCapabilities) -> str:
    return "input_reference" if capabilities.video else "image"
