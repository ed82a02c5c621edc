"""Builds the `RequestParams` that a rank runs from a client's submission, in ordered stages.

Each stage is a function from immutable values to the next one, and raises a 400 for what it cannot accept. A
value that the model would change is refused, so that a client gets what it asked for. A value that would have
no effect becomes a warning.

`check_request` runs the stages that open no file, so it is quick. `build_request` runs the rest. If there are
files it is slow, and runs on a thread once the request has a place in the queue.
"""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from diffusion_api.spec import Lora
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import RequestError, refuse
from diffusion_worker.requests import audio_inputs, image_inputs, reference_inputs, video_inputs
from diffusion_worker.requests.arguments import check_combination
from diffusion_worker.requests.capabilities import Task
from diffusion_worker.requests.fields import Fields, check_fields, with_defaults
from diffusion_worker.requests.ignored_fields import drop_ignored
from diffusion_worker.requests.length import choose_length
from diffusion_worker.requests.params import LoraFile, RequestParams
from diffusion_worker.requests.schemas import GenerationBody, Submission
from diffusion_worker.requests.served_model import ModelTask, ServedModel
from diffusion_worker.requests.sizes import choose_size
from diffusion_worker.requests.tasks import check_inputs, possible_tasks, task_for
from diffusion_worker.requests.uploads import Uploads, fields_by_input, match_uploads


class CheckedRequest(NamedTuple):
    """A request that is valid as far as can be told without opening its files."""

    task: ModelTask  # The task that its file fields ask for.
    uploads: Uploads
    # The fields as each possible task reads them, or its refusal. There are two tasks if a hole in the image
    # may stand in for the mask, which only decoding shows.
    fields_by_task: Mapping[Task, Fields | RequestError]

    @property
    def loras(self) -> list[Lora]:
        """Those whose files the request needs."""
        fields = next(each for each in self.fields_by_task.values() if isinstance(each, Fields))
        names = {choice.name for choice in fields.loras}
        return [lora for lora in self.task.model.loras if lora.name in names]

    def fields_for(self, task: Task) -> Fields:
        if task not in self.fields_by_task:  # The model only inpaints, and the image has no hole.
            raise refuse("mask", "is required by this model.")
        if isinstance(fields := self.fields_by_task[task], RequestError):
            raise fields
        return fields


class BuiltRequest(NamedTuple):
    """A request that is ready to run. Its size, steps and frames are None if only the pipeline knows them."""

    params: RequestParams
    warnings: tuple[str, ...]
    size: Size | None
    steps: int | None
    frames: int | None


def check_request(submission: Submission[GenerationBody], model: ServedModel) -> CheckedRequest:
    """Choose the task, drop the ignored fields, check the others, and add the defaults."""
    body = submission.body
    file_fields = fields_by_input(submission.files, model.capabilities)
    tasks = possible_tasks(body, file_fields, model)
    fields_by_task: dict[Task, Fields | RequestError] = {}
    for task in tasks:
        try:
            check_inputs(body, file_fields, task)
            used = drop_ignored(body, task)
            asked = check_fields(body, used, task)
            fields_by_task[task.name] = with_defaults(asked)
        except RequestError as refusal:
            fields_by_task[task.name] = refusal
    refusals = [each for each in fields_by_task.values() if isinstance(each, RequestError)]
    if len(refusals) == len(tasks):
        raise refusals[0]
    uploads = match_uploads(submission.files, file_fields, tasks[0])
    return CheckedRequest(tasks[0], uploads, fields_by_task)


def build_request(checked: CheckedRequest, lora_files: tuple[LoraFile, ...] = ()) -> BuiltRequest:
    """Decode the images, choose the length and the size, fit the uploads to them, and join the arguments.

    Videos are decoded after the length and the size are known, so that no more of one is held than is used.
    """
    uploads = checked.uploads
    decoded = image_inputs.decode_images(uploads, checked.task)
    fields = checked.fields_for(task_for({*uploads, *decoded.values}))
    task, body = fields.task, fields.body
    first_video = video_inputs.inspect_first(uploads, task)
    length = choose_length(fields, first_video)
    size = choose_size(fields, decoded, first_video)
    audio, soundtrack = audio_inputs.decode_audio(uploads, length, task)
    references = reference_inputs.decode_references(uploads, length, task)
    videos = video_inputs.decode_videos(uploads, length, size.value, task)
    images = image_inputs.scale_images(decoded, size, task)
    arguments = {**fields.arguments, **length.arguments, **size.arguments, **videos.values, **images.values}
    arguments |= {**audio.values, **references.values}
    check_combination(arguments, task, has_uploads=bool(uploads))
    params = RequestParams(
        task=task.name,
        arguments=arguments,
        seed=secrets.randbits(32) if body.seed is None else body.seed,
        loras=fields.loras,
        frame_rate=length.rate,
        soundtrack=soundtrack,
        exact_size=not uploads or size.is_fixed,
        settings=fields.settings,
        extra_params=fields.extra_params,
        lora_files=lora_files,
        max_prompt_tokens=task.limits.max_prompt_tokens,
    )
    return BuiltRequest(
        params,
        warnings=(
            *fields.warnings,
            *length.warnings,
            *references.warnings,
            *videos.warnings,
            *images.warnings,
        ),
        size=Size.of(arguments) or task.capabilities.default_size,
        steps=task.steps(arguments),
        frames=task.effective(arguments, "num_frames"),
    )
