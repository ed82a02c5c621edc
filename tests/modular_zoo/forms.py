"""The HTTP form that asks for what diffusers' arguments do, and the pixels of its reply."""

import base64
import io

import numpy as np
from PIL import Image

from diffusion_worker.requests.schemas import GenerationBody
from tests.worker.in_process import described, movie, png

_FIELDS = {*GenerationBody.model_fields, "num_frames", "fps"}


def form_for(family, workflow, **changes):
    """The files and the other fields, as `Served.post` takes them."""
    arguments = family.workflows[workflow] | changes
    arguments.pop("output_type", None)
    files, fields, extra = {}, {"num_inference_steps": None}, {}
    if "width" in arguments:
        fields["size"] = f"{arguments.pop('width')}x{arguments.pop('height')}"
    for name, value in arguments.items():
        if isinstance(_first(value), Image.Image):
            files["mask" if name == "mask_image" else name] = _files(name, value)
        elif isinstance(_first(value), str | int | float):
            (fields if name in _FIELDS else extra)[name] = value
        else:
            assert workflow in family.forms, f"the family must say in `forms` how {name} is sent"
    for name, value in family.forms.get(workflow, {}).items():
        if name == "extra_params":
            extra |= value
        elif isinstance(value, list) and isinstance(value[0], Image.Image):
            files[name] = [png(each) if isinstance(each, Image.Image) else each for each in value]
        else:
            (files if isinstance(_first(value), bytes) else fields)[name] = value
    return files, fields | {"extra_params": extra}


def output(worker, family, workflow, **changes):
    """The pixels of a reply. Those of a video are taken before its lossy codec."""
    files, fields = form_for(family, workflow, **changes)
    reply = worker.post(files, **fields)
    assert reply.status_code == 200, (workflow, reply.text)
    if reply.headers["Content-Type"] == "video/mp4":
        frames = getattr(worker.made, "frames", worker.made)
        assert described(reply.content)[:3] == frames.shape[2::-1], workflow
        return frames.astype(int)
    pictures = [Image.open(io.BytesIO(base64.b64decode(each["b64_json"]))) for each in reply.json()["data"]]
    return np.stack(pictures).astype(int)


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _files(name, images):
    if not isinstance(images, list):
        return png(images)
    return movie(images) if name.endswith(("video", "mask")) else [png(image) for image in images]
