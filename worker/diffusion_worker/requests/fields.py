"""Checks the fields of a request against its task, turns them into arguments, and adds the defaults.

Nothing here depends on what the request's files hold. The length and the size may, so they come later.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from diffusion_api.record import clip
from diffusion_api.spec import Limits
from diffusion_api.validation import suggest
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import ALIASES, argument_for
from diffusion_worker.requests.checks import (
    check_frame_rate,
    check_frames,
    check_limit,
    check_size,
    custom_schedule,
    parse_size,
)
from diffusion_worker.requests.extra_params import check_extra_param
from diffusion_worker.requests.ignored_fields import UsedFields, ignore, why_ignored
from diffusion_worker.requests.params import LORA_SUFFIX, LoraChoice, default_loras
from diffusion_worker.requests.schemas import GenerationBody, ImageRequest, VideoRequest
from diffusion_worker.requests.served_model import ModelTask, ServedModel

_LONGEST_SIDES = {"webp": 16_383, "jpeg": 65_500}
_DEFAULT_MAX_STEPS = Limits().max_steps


class Fields(NamedTuple):
    """A request's fields, checked against one task."""

    task: ModelTask
    body: GenerationBody  # As the client sent it.
    arguments: Mapping[str, Any]  # Without the length, the size and the uploads.
    extra_params: tuple[str, ...]  # The names of those `arguments` that came from extra_params.
    settings: Mapping[str, float]
    loras: tuple[LoraChoice, ...]
    size: Size | None  # The one that the client asked for.
    warnings: tuple[str, ...]


def check_fields(body: GenerationBody, used: UsedFields, task: ModelTask) -> Fields:
    """What the client asked for, if the model can do it within its limits."""
    arguments, warnings = _extra_arguments(used.extra_params, task) | dict(used.controls), [*used.warnings]
    schedule = custom_schedule(arguments)
    if schedule and arguments.get("num_inference_steps") not in (None, len(schedule)):
        warnings.append(ignore("num_inference_steps", "has no effect beside sigmas or timesteps.", task))
        del arguments["num_inference_steps"]
    if isinstance(body, VideoRequest) and body.num_frames:
        check_num_frames(body.num_frames, task)
    if isinstance(body, VideoRequest) and body.fps:
        check_frame_rate(body.fps, task.capabilities)
    subject = _subject_arguments(body, arguments.get("class_labels"), task)
    if body.prompt and not subject.keys() & {"prompt", "class_labels"}:
        warnings.append(ignore("prompt", "has no effect, since this model reads no text.", task))
    if size := _asked_size(body):
        check_output_size(size, body, task)
    loras, extra = _loras(body, task.model), tuple(used.extra_params)
    return Fields(task, body, arguments | subject, extra, used.settings, loras, size, tuple(warnings))


def with_defaults(fields: Fields) -> Fields:
    """Add the defaults that the pipeline would not choose, and drop what their guidance leaves unused."""
    task, limits = fields.task, fields.task.limits
    defaults = _missing_arguments(fields.arguments, task)
    for name in defaults:
        _check_declared(name, task)
    arguments = {**fields.arguments, **defaults}
    # The default of maxSteps does not apply to the pipeline's own default, which is 1000 steps for DDPM.
    is_limited = "num_inference_steps" in arguments or limits.max_steps != _DEFAULT_MAX_STEPS
    if is_limited and not custom_schedule(arguments):
        check_limit("num_inference_steps", task.steps(arguments) or 0, limits.max_steps)
    warnings = [*fields.warnings]
    for name, reason, neutral in list(_unused_guidance(fields, arguments)):
        warnings.append(ignore(name, reason, task))
        if neutral is None:
            del arguments[name]
        else:
            arguments[name] = neutral
    return fields._replace(arguments=arguments, warnings=tuple(warnings))


def check_num_frames(frames: int, task: ModelTask) -> None:
    _check_declared("num_frames", task)
    check_frames(frames, task.limits, task.capabilities)


def check_output_size(size: Size, body: GenerationBody, task: ModelTask) -> None:
    """Refuse a size that the model cannot make, or that the file of the reply cannot hold."""
    check_size(size, task.limits, task.capabilities)
    if isinstance(body, ImageRequest):
        most = _LONGEST_SIDES.get(body.output_format, math.inf)
        if max(size) > most:
            raise refuse("size", f"{size} has a side above the {most} of {body.output_format}. Ask for png.")


def _check_declared(name: str, task: ModelTask) -> None:
    if name not in task.parameters:
        raise refuse(name, "is no argument of this pipeline. Leave it out.")


def _extra_arguments(extra: Mapping[str, Any], task: ModelTask) -> dict[str, Any]:
    for name in (name for name in ALIASES if name in extra and "num_frames" in task.parameters):
        raise refuse(f"extra_params.{name}", "cannot be set. Send it as the field num_frames.")
    arguments = {name: check_extra_param(name, extra[name], task.parameters, task.limits) for name in extra}
    if (most := task.capabilities.max_tokens) and "max_sequence_length" in extra:
        check_limit("extra_params.max_sequence_length", extra["max_sequence_length"], most)
    return arguments


def _subject_arguments(body: GenerationBody, labels: Any, task: ModelTask) -> dict[str, Any]:
    """The arguments that say what to make, a prompt or class labels, and how many images."""
    declared, capabilities, text = task.parameters, task.capabilities, (body.prompt or "").strip()
    count = body.n if isinstance(body, ImageRequest) else 1
    check_limit("n", count, task.limits.max_images)
    by_class = "prompt" not in declared and "class_labels" in declared and capabilities.classes
    if by_class and (text or labels is not None or declared["class_labels"].required):
        if labels is None:
            labels = int(text) if re.fullmatch("[0-9]{1,6}", text) else capabilities.labels.get(text)
        labels = labels if isinstance(labels, list) else [labels]
        if any(label is None or not 0 <= label < capabilities.classes for label in labels):
            raise refuse(
                "prompt", f"must be a label of this model, or a class number below {capabilities.classes}."
            )
        check_limit("n", count * len(labels), task.limits.max_images)
        count_name = argument_for("count", declared)
        return {"class_labels": labels * count} | ({count_name: count * len(labels)} if count_name else {})
    if "prompt" in declared and body.prompt is None and not declared["prompt"].default:
        raise refuse("prompt", "is required by this model.")
    subject: dict[str, Any] = {}
    if "prompt" in declared:
        subject["prompt"] = declared["prompt"].default if body.prompt is None else body.prompt
    if count > 1:
        if not (count_name := argument_for("count", declared)):
            raise refuse("n", "must be 1 for this model.")
        subject[count_name] = count
    return subject


def _asked_size(body: GenerationBody) -> Size | None:
    size = parse_size(body.size) if body.size not in (None, "auto") else None
    if isinstance(body, VideoRequest) and (body.width or body.height):
        if not body.width or not body.height or size not in (None, (body.width, body.height)):
            raise refuse("size", "must be given once: as size, or as both width and height.")
        size = Size(body.width, body.height)
    return size


def _loras(body: GenerationBody, model: ServedModel) -> tuple[LoraChoice, ...]:
    if body.lora is None:
        return default_loras(model.loras)
    if len(body.lora) > (limit := model.serving.limits.max_loras):
        raise refuse("lora", f"names {len(body.lora)} LoRAs, and serving.limits.maxLoras is {limit}.")
    known, chosen = {lora.name: lora.scale for lora in model.loras}, {}
    for lora in body.lora:
        name = lora.name if lora.name in known else lora.name.removesuffix(LORA_SUFFIX)
        if name not in known:
            advice = clip(suggest(name, known), 500) if known else "This model has no LoRAs."
            where = "model.loras or model.loraFolder"
            raise refuse("lora", f"names '{clip(lora.name, 64)}', which is not in {where}. {advice}")
        if name in chosen:
            raise refuse("lora", f"names {name} twice. Name it once, with the sum of the scales.")
        chosen[name] = LoraChoice(name, known[name] if lora.scale is None else lora.scale)
    return tuple(chosen.values())


def _missing_arguments(asked: Mapping[str, Any], task: ModelTask) -> dict[str, Any]:
    """The defaults to pass beside the arguments that a request has asked for, apart from length and size."""
    wanted = {name: each.value for name, each in task.defaults.items() if each.must_be_passed}
    unwanted = {*asked, "size", "num_frames", "fps"}
    if "guidance_scale" in asked:
        unwanted.add("guidance_scale_2")  # The pipeline then guides both experts alike.
    if asked.get("guidance_scale", math.inf) <= 1 and not {"true_cfg_scale", "negative_prompt"} & set(asked):
        unwanted |= {"true_cfg_scale", "negative_prompt"}  # It asks for no guidance, under the usual name.
    if (wanted | dict(asked)).get("true_cfg_scale", 0) <= 1:
        unwanted.add("negative_prompt")
    if custom_schedule(asked):
        unwanted.add("num_inference_steps")
    elif (steps := task.defaults.get("num_inference_steps")) and steps.source == "model":
        # An edit runs only the share of its steps that `strength` gives, and at least one must be left.
        strength = task.effective(asked, "strength")
        enough = math.ceil(1 / strength) if isinstance(strength, int | float) and strength > 1e-6 else 1
        wanted["num_inference_steps"] = max(steps.value, min(enough, task.limits.max_steps))
    return {name: value for name, value in wanted.items() if name not in unwanted}


def _unused_guidance(asked: Fields, arguments: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The fields that the guidance of `arguments` leaves unused, each with why and its neutral value."""
    task, second_scale = asked.task, asked.body.guidance_scale_2 or 0
    scale_name = "true_cfg_scale" if "true_cfg_scale" in task.parameters else "guidance_scale"
    scale = task.effective(arguments, scale_name)
    if isinstance(scale, int | float) and scale <= (off := task.parameters[scale_name].off_up_to):
        reason = f"has no effect on this model unless {scale_name} is above {off:g}."
        guides_sound = (task.effective(arguments, "audio_guidance_scale") or 0) > 1
        if asked.arguments.get("negative_prompt") and not guides_sound:
            yield "negative_prompt", reason, ""
        if second_scale > 1 and not why_ignored("guidance_scale_2", second_scale, task):
            yield "guidance_scale_2", reason, None
    if arguments.get("true_cfg_scale", 0) > 1 and task.effective(arguments, "negative_prompt") is None:
        yield "true_cfg_scale", 'has no effect without a negative_prompt. Send one, even "".', 1.0
