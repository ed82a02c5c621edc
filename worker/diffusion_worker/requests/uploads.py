"""Matches a request's file fields to the pipeline's inputs. No file is opened here.

A file field has the name of the pipeline's argument, or else one of OpenAI's names for the main image and its
mask.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from diffusion_api.spec import Limits
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import FileInput, PipelineCapabilities
from diffusion_worker.requests.served_model import ModelTask

_OPENAI_FIELDS = {"image": "image", "input_reference": "image", "mask": "mask_image"}
REFERENCE_OUTPUTS = 4  # Unless a limit is set, references may be as large as this many outputs.


class FileField(NamedTuple):
    """One file field of a request, and the input that it fills."""

    name: str
    files: Sequence[BinaryIO]
    input: FileInput


Uploads = Mapping[str, FileField]  # By the key of the input.


class Decoded(NamedTuple):
    """The pipeline's arguments that some uploads give, and what the client should know of them."""

    values: Mapping[str, Any] = {}
    warnings: tuple[str, ...] = ()


def accepted_fields(capabilities: PipelineCapabilities, *standard: str) -> tuple[str, ...]:
    """The file fields of a route: the `standard` ones, and the pipeline's own."""
    own = (taken.argument for inputs in capabilities.inputs.values() for taken in inputs.values())
    return tuple(dict.fromkeys((*standard, *own)))


def fields_by_input(names: Collection[str], capabilities: PipelineCapabilities) -> dict[str, str]:
    """The names of a request's file fields, by the key of the input that each fills."""
    if not names:
        return {}
    inputs = {key: taken for task in capabilities.inputs.values() for key, taken in task.items()}
    keys = _OPENAI_FIELDS | {taken.argument: key for key, taken in inputs.items()}
    if "image" not in inputs:  # OpenAI's client has no other field for a video to start from.
        keys["input_reference"] = next((key for key in inputs if _shows_something(inputs[key])), "image")
    fields: dict[str, str] = {}
    for name in names:
        if (other := fields.setdefault(keys[name], name)) != name:
            raise refuse(name, f"and {other} are the same input of this model. Send one of them.")
    return fields


def _shows_something(taken: FileInput) -> bool:
    return not taken.is_mask and taken.kind != "audio"


def match_uploads(
    files: Mapping[str, Sequence[BinaryIO]], fields: Mapping[str, str], task: ModelTask
) -> Uploads:
    """Give each of the task's inputs its files, and check their number."""
    uploads = {
        key: FileField(fields[key], files[fields[key]], taken)
        for key, taken in task.inputs.items()
        if key in fields
    }
    for upload in uploads.values():
        _check_count(upload, task.limits)
    return uploads


def most_files(taken: FileInput, limits: Limits) -> int:
    return min(taken.most, limits.max_references) if taken.takes_references else taken.most


def _check_count(upload: FileField, limits: Limits) -> None:
    count, taken, most = len(upload.files), upload.input, most_files(upload.input, limits)
    if taken.least <= count <= most or (taken.kind == "video" and taken.most == 1):
        return
    if taken.least > 1:
        needs = f"takes {taken.least}: one for each of its control models, in their order"
    elif taken.most > 1:
        needs = f"takes at most {most}"
    else:
        needs = "takes one. It cannot combine several, so send a request for each"
    raise refuse(upload.name, f"has {count} file{'s' * (count > 1)}, and this model {needs}.")
