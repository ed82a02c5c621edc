"""Decodes a request's references: images, videos and sounds in one field, which the output is to draw on.

Each file's content says what it is, and their order is kept. They have no say in the output's shape. A model
attends to a video or a sound only for as long as its output lasts, so little more than that is read.
"""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from PIL.Image import Image

from diffusion_worker.media import audio_files, scaling, video_files
from diffusion_worker.media.values import Clip, Size, Sound
from diffusion_worker.request_error import refuse
from diffusion_worker.requests import audio_inputs, image_inputs
from diffusion_worker.requests.length import Length
from diffusion_worker.requests.served_model import ModelTask
from diffusion_worker.requests.uploads import REFERENCE_OUTPUTS, Decoded, FileField, Uploads

_SPARE_SECONDS = 1  # A pipeline may round its length up to whole chunks of frames.


def decode_references(uploads: Uploads, length: Length, task: ModelTask) -> Decoded:
    values: dict[str, Any] = {}
    warnings: list[str] = []
    for key, upload in uploads.items():
        if upload.input.kind == "reference":
            assert length.rate
            frames = length.frames or task.effective({}, "num_frames") or task.limits.max_frames
            values[key] = _decode(upload, frames / length.rate, length.rate, task, warnings)
            _check_rules(values[key], upload)
    return Decoded(values, tuple(dict.fromkeys(warnings)))


def _check_rules(items: list[Any], upload: FileField) -> None:
    """The pipeline checks these too, but only once the request has had its turn, which would fail a job."""
    rules, name = upload.input.rules, upload.name
    if not rules.takes_audio_alone and all(isinstance(item, Sound) for item in items):
        raise refuse(name, "has only sound, which must be paired with at least one image or video.")
    for kind, holder in (("image", Image), ("video", Clip), ("audio", Sound)):
        alike: list[Any] = [item for item in items if isinstance(item, holder)]
        if len(alike) > (most := rules.most_of_kind.get(kind, rules.most)):
            raise refuse(name, f"has {len(alike)} {kind} files, and this model takes at most {most}.")
        lengths = [] if kind == "image" else [item.seconds for item in alike]
        if min(lengths, default=math.inf) < rules.least_seconds:
            raise refuse(name, f"has {kind} that is shorter than {rules.least_seconds:g} seconds.")
        if sum(lengths) > rules.most_seconds + 1e-6:
            raise refuse(name, f"has more than {rules.most_seconds:g} seconds of {kind} in all. Send less.")
    for item in (item for item in items if not isinstance(item, Sound)):
        size = Size(*(item.frames[0] if isinstance(item, Clip) else item).size)
        if max(size) > (ratio := rules.most_aspect_ratio) * min(size):
            raise refuse(name, f"has a file of {size}. Crop it to between 1:{ratio:g} and {ratio:g}:1.")


def _decode(
    upload: FileField, seconds: float, rate: float, task: ModelTask, warnings: list[str]
) -> list[Any]:
    is_image = [video_files.is_image(file, upload.name) for file in upload.files]
    stills = upload._replace(
        files=[file for file, still in zip(upload.files, is_image, strict=True) if still]
    )
    images = iter(image_inputs.decode_references(stills, task, warnings))
    items: list[Any] = []
    room = REFERENCE_OUTPUTS * math.ceil((seconds + _SPARE_SECONDS) * rate)
    for file, still in zip(upload.files, is_image, strict=True):
        if still:
            items.append(next(images))
            continue
        items.append(item := _video_or_sound(file, upload, seconds + _SPARE_SECONDS, rate, task))
        if item.seconds > seconds + _SPARE_SECONDS / 2:
            warnings.append(
                f"Of each video and sound in {upload.name}, only the first {seconds:.3g} seconds were used."
            )
        if isinstance(item, Clip) and (room := room - len(item.frames)) < 0:
            raise refuse(upload.name, f"has more video than {REFERENCE_OUTPUTS} outputs together. Send less.")
    return items


def _video_or_sound(
    file: BinaryIO, upload: FileField, seconds: float, rate: float, task: ModelTask
) -> Clip | Sound:
    wanted = upload.input.sound
    assert wanted
    limits = task.limits
    if not audio_files.has_pictures(file, upload.name, limits):
        return audio_files.convert(audio_inputs.read_required(file, upload, task, seconds), wanted)
    with video_files.opened([file], upload.name, limits, is_mask=False) as video:
        own_rate = video.rate or rate
        frames: list[Image] = []
        for frame in _at_most(rate, video.frames, own_rate):
            shape = Size(*frame.size)
            size = frames[0].size if frames else scaling.size_to_cover(shape, shape, limits.max_pixels)
            frames.append(scaling.resize(frame, size))
            if len(frames) >= seconds * min(rate, own_rate):
                break
    if not frames:
        raise refuse(upload.name, "has a video that is shorter than one frame of the output.")
    sound = audio_files.read_sound(file, upload.name, limits, seconds)
    return Clip(frames, min(rate, own_rate), sound and audio_files.convert(sound, wanted))


def _at_most(rate: float, frames: Iterator[Image], own_rate: float) -> Iterator[Image]:
    """The frames that are left at a lower rate: for each moment the last that falls on it, as in FFmpeg."""
    scale = min(1, rate / own_rate)
    for number, frame in enumerate(frames):
        if math.floor((number + 1) * scale + 0.5) > math.floor(number * scale + 0.5):
            yield frame
