"""The call forms of a standard pipeline, and the names and types that its arguments take in a call."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers

from diffusion_api.reasons import describe
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.pipelines import controlnets, media_inputs, safety_setting
from diffusion_worker.pipelines.call_forms import CallForm, unknown_schedules
from diffusion_worker.pipelines.standard import prompt_encoding, signature
from diffusion_worker.requests.capabilities import Parameter

log = logging.getLogger(__name__)


def forms_of(pipeline: Any) -> list[CallForm]:
    """Every plausible way to call a pipeline, simplest first."""
    chunks_prompts = bool(prompt_encoding.chunked_method(pipeline))
    bare = CallForm(pipeline, _usable_parameters(pipeline), chunks_prompts=chunks_prompts)
    inputs = media_inputs.with_request_keys(signature.media_inputs(type(pipeline)))
    return bare.with_each_choice_of(controlnets.with_copies(inputs, pipeline))


def task_pipeline_forms(pipeline: Any, video: bool) -> Iterator[CallForm]:
    """The call forms that start from an image, on the task pipelines that take this one's components."""
    # They are found by name. diffusers' own table of them imports every pipeline, which takes seconds.
    stem = type(pipeline).__name__.removesuffix("Pipeline")
    kinds = {"ImageToVideo": "edit"} if video else {"Img2Img": "edit", "Inpaint": "inpaint"}
    for kind, task in kinds.items():
        task_class = getattr(diffusers, f"{stem}{kind}Pipeline", None)
        if task_class and (task_pipeline := _build_from(pipeline, task_class)):
            yield from [form for form in forms_of(task_pipeline) if form.task == task][:1]


def translate(form: CallForm, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A request's arguments, with the names and types that the form's pipeline takes."""
    declared, aliases = form.declared, signature.aliased_names(type(form.pipeline))
    own = form.with_own_inputs({aliases.get(name, name): value for name, value in arguments.items()})
    own = controlnets.with_lists(own, form)
    if "guidance_schedule" in declared and "guidance_scale" in own:  # Only one of them may be set.
        own.setdefault("guidance_schedule", None)
    if "intermediate_timesteps" in declared and own.get("num_inference_steps", 2) != 2:
        # Its default is the boundary between exactly two steps, and the pipeline refuses it for others.
        own.setdefault("intermediate_timesteps", None)
    return own


def _usable_parameters(pipeline: Any) -> dict[str, Parameter]:
    """The arguments of the pipeline's class, without those that its components cannot honour."""
    declared = signature.parameters(type(pipeline))
    if "boundary_ratio" in pipeline.config and pipeline.config["boundary_ratio"] is None:
        declared.pop("guidance_scale_2", None)
    if pipeline.config.get(safety_setting.NAME):  # Only the spec may switch a safety checker off.
        declared.pop("enable_safety_check", None)
    if "retrieve_timesteps" in inspect.unwrap(type(pipeline).__call__).__code__.co_names:
        for name in unknown_schedules(pipeline):
            declared.pop(name, None)
    return controlnets.with_mode(declared, pipeline)


def _build_from(pipeline: Any, task_class: Any) -> Any:
    """Build a task pipeline from the pipeline's components. Returns None if they do not suit it."""
    taken = diffusers_compat.init_arguments(task_class)
    if taken.components - set(pipeline.components) - taken.optional_components:
        return None
    settings = {name: pipeline.config[name] for name in taken.settings if name in pipeline.config}
    try:
        return task_class(**(settings | {name: pipeline.components.get(name) for name in taken.components}))
    except (AttributeError, TypeError, ValueError) as error:
        log.info("%s does not take this model's components: %s", task_class.__name__, describe(error))
        return None
