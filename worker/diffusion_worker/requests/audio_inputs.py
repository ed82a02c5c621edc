"""Decodes a request's audio, at the sample rate that the pipeline takes.

A soundtrack is the sound that the video is made to, such as speech. It gives the video its length, and the
MP4 gets it as it was uploaded, unless the pipeline makes a sound of its own.
"""

from typing import Any, BinaryIO

from diffusion_worker.media import audio_files
from diffusion_worker.media.values import Sound
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.length import Length
from diffusion_worker.requests.served_model import ModelTask
from diffusion_worker.requests.uploads import Decoded, FileField, Uploads

_LONGEST = 60  # Seconds of a sound that is no soundtrack.


def decode_audio(uploads: Uploads, length: Length, task: ModelTask) -> tuple[Decoded, Sound | None]:
    """The value of each input that takes audio, and the soundtrack if there is one."""
    values: dict[str, Any] = {}
    soundtrack = None
    for key, upload in uploads.items():
        if upload.input.kind != "audio":
            continue
        wanted = upload.input.sound
        assert wanted
        if upload.input.is_soundtrack and length.rate:
            soundtrack = _read_soundtrack(upload, length.rate, task)
            values[key] = audio_files.convert(soundtrack, wanted)
        else:
            values[key] = [audio_files.convert(_read_whole(f, upload, task), wanted) for f in upload.files]
    return Decoded(values), soundtrack


def read_required(file: BinaryIO, upload: FileField, task: ModelTask, seconds: float) -> Sound:
    if sound := audio_files.read_sound(file, upload.name, task.limits, seconds):
        return sound
    raise refuse(upload.name, "holds no sound. Send an audio file, or a video that has sound.")


def _read_soundtrack(upload: FileField, rate: float, task: ModelTask) -> Sound:
    most = task.limits.max_frames
    sound = read_required(upload.files[0], upload, task, (most + 2) / rate)
    if sound.seconds * rate >= most + 1:
        limit = f"this deployment's limit of {most} frames at {rate:g} a second"
        raise refuse(
            upload.name, f"is longer than {limit}. Cut it to {int(most / rate * 100) / 100:g} seconds."
        )
    if sound.seconds * rate < 1:
        raise refuse(upload.name, "is shorter than one frame of the video.")
    return sound


def _read_whole(file: BinaryIO, upload: FileField, task: ModelTask) -> Sound:
    sound = read_required(file, upload, task, _LONGEST + 1)
    if sound.seconds > _LONGEST:
        raise refuse(upload.name, f"has a sound of more than {_LONGEST} seconds. Cut it shorter.")
    return sound
