"""Decodes a request's videos and conditions, at the size and the length of the video that it will make.

An aligned video has one frame for each frame of the output, as a control video or a mask does. The first one
gives the output its shape, its length and its frame rate, unless the request sets those. Other videos are
continued or placed by the pipeline, and are read whole.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from PIL.Image import Image

from diffusion_worker.media import masks, scaling, video_files
from diffusion_worker.media.image_files import read_image
from diffusion_worker.media.values import Size
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.fields import check_num_frames
from diffusion_worker.requests.length import FirstVideo, Length
from diffusion_worker.requests.served_model import ModelTask
from diffusion_worker.requests.uploads import Decoded, FileField, Uploads

Frames = list[Image]


def inspect_first(uploads: Uploads, task: ModelTask) -> FirstVideo | None:
    """Decode one frame of the first aligned video, or else of the first video or condition."""
    if not uploads or not (videos := _aligned(uploads) or _whole(uploads)):
        return None
    upload = next(iter(videos.values()))
    files = _files_of_each(upload)[0]
    if image := _condition_image(files, upload, task):
        return FirstVideo(Size(*image.size), is_aligned=False, rate=None)
    with video_files.opened(files, upload.name, task.limits, upload.input.is_mask) as video:
        taken, shape = upload.input, Size(*next(video.frames).size)
        rate = None if taken.is_resampled else video.rate
        return FirstVideo(None if taken.keeps_shape else shape, taken.aligned, rate)


def decode_videos(uploads: Uploads, length: Length, size: Size | None, task: ModelTask) -> Decoded:
    """The value of each input that takes videos or conditions, and `num_frames` if any is aligned."""
    if not uploads:
        return Decoded()
    aligned = _decode_aligned(found, length, size, task) if (found := _aligned(uploads)) else Decoded()
    whole = {key: _decode_whole(upload, size, task) for key, upload in _whole(uploads).items()}
    return Decoded({**aligned.values, **whole}, aligned.warnings)


def _aligned(uploads: Uploads) -> Uploads:
    """The aligned videos, with those that give no shape and then the masks last."""
    aligned = [(key, upload) for key, upload in uploads.items() if upload.input.aligned]
    return dict(sorted(aligned, key=lambda item: (item[1].input.is_mask, item[1].input.keeps_shape)))


def _whole(uploads: Uploads) -> Uploads:
    videos = {key: each for key, each in uploads.items() if each.input.kind in ("video", "condition")}
    return {key: each for key, each in videos.items() if not each.input.aligned}


def _files_of_each(upload: FileField) -> list[Sequence[BinaryIO]]:
    """The files of each video. Only where the input takes one video can several files be its frames."""
    return [upload.files] if upload.input.most == 1 else [[file] for file in upload.files]


def _condition_image(files: Sequence[BinaryIO], upload: FileField, task: ModelTask) -> Image | None:
    """The image, if these files are a condition that is not a video."""
    if upload.input.kind != "condition" or not video_files.is_image(files[0], upload.name):
        return None
    return read_image(files[0], upload.name, task.limits, 1 / len(upload.files)).pixels


def _decode_aligned(uploads: Uploads, length: Length, size: Size | None, task: ModelTask) -> Decoded:
    asked, limit, default = length.frames, task.limits.max_frames, task.defaults.get("num_frames")
    most = asked or (min(int(default.value), limit) if default else limit)
    videos: dict[str, list[Frames]] = {key: [] for key in uploads}
    lengths: list[tuple[str, int]] = []  # The field and the length of each, apart from masks of one image.
    warnings = []
    for key, upload in uploads.items():
        for files in _files_of_each(upload):
            # One more frame shows a longer video.
            frames, shape = _read_frames(files, upload, size, most + 1, task, length.rate)
            if size and not upload.input.keeps_shape and not scaling.same_shape(shape, size):
                warnings.append(f"{upload.name} was stretched from {shape} to {size}.")
            if upload.input.is_mask and all(map(masks.is_empty, frames)):
                raise refuse(upload.name, "selects nothing. Make it white where the video may change.")
            videos[key].append(frames)
            if len(frames) > 1 or not upload.input.is_mask:
                lengths.append((upload.name, len(frames)))
    count, step = _common_length(lengths, asked, most, task), task.capabilities.frame_step
    for name in (name for name, own in lengths if own > count and not asked):
        rule = f"one more than a multiple of {step}, " if step > 1 else ""
        advice = f"num_frames may be {rule}up to {limit}."
        warnings.append(f"Only the first {count} frames of {name} were used. {advice}")
    cut = {key: [(v * count if len(v) == 1 else v)[:count] for v in each] for key, each in videos.items()}
    values = {key: each if len(each) > 1 else each[0] for key, each in cut.items()}
    return Decoded({**values, "num_frames": count}, tuple(warnings))


def _common_length(lengths: Sequence[tuple[str, int]], asked: int | None, most: int, task: ModelTask) -> int:
    """The most frames that every aligned video has, and that the model can make."""
    field, shortest = min(lengths, key=lambda video: video[1], default=("", most))
    usable, least = min(shortest, most), task.capabilities.min_frames
    count = usable - (usable - 1) % task.capabilities.frame_step
    if shortest < least:
        raise refuse(field, f"has {shortest} frames, and this model needs at least {least}.")
    if asked and shortest < asked:
        advice = f"Send a longer one, or set num_frames to {count}."
        raise refuse(field, f"has {shortest} frames, and the request asks for {asked}. {advice}")
    check_num_frames(count, task)
    return count


def _decode_whole(upload: FileField, size: Size | None, task: ModelTask) -> Any:
    items: list[Image | Frames] = []
    room = task.limits.max_frames
    for files in _files_of_each(upload):
        if image := _condition_image(files, upload, task):
            items.append(image)
            continue
        frames, _ = _read_frames(files, upload, size, room + 1, task)
        if (room := room - len(frames)) < 0:
            limit = f"this deployment's limit of {task.limits.max_frames} frames"
            raise refuse(upload.name, f"has more than {limit}. Cut it shorter.")
        items.append(frames)
    return items if len(items) > 1 or upload.input.kind == "condition" else items[0]


def _read_frames(
    files: Sequence[BinaryIO],
    upload: FileField,
    size: Size | None,
    most: int,
    task: ModelTask,
    rate: float | None = None,
) -> tuple[Frames, Size]:
    """The first frames of one video, fitted to an output of `size` and `rate`, and their former size."""
    max_pixels = task.limits.max_pixels
    with video_files.opened(files, upload.name, task.limits, upload.input.is_mask) as video:
        first = next(video.frames)
        shape = Size(*first.size)
        if size is None:  # The pipeline goes by the size of its video.
            if math.prod(size := shape) > max_pixels:
                limit = f"this deployment's limit of {max_pixels} pixels"
                raise refuse(upload.name, f"has frames of more than {limit}. Scale it down.")
        elif upload.input.keeps_shape or not upload.input.aligned:
            size = scaling.size_to_cover(shape, size, max_pixels)
        frames: Iterator[Image] = chain([first], video.frames)
        if upload.input.is_resampled and rate and video.rate:
            frames = _nearest_frames(frames, video.rate, rate)
        return [scaling.resize(frame, size) for frame in islice(frames, most)], shape


def _nearest_frames(frames: Iterator[Image], own_rate: float, rate: float) -> Iterator[Image]:
    """The video at another frame rate, with the frames that diffusers would pick."""
    made = 0
    for number, frame in enumerate(frames):
        while round(made / rate * own_rate) <= number:
            made += 1
            yield frame
