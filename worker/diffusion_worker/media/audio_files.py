"""Decodes the sound of one uploaded file, and converts it to the form that a pipeline takes.

Decoding is slow, and must not run on the event loop: see `supervisor/admission.py`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from diffusion_api.spec import Limits
from diffusion_worker.media import video_files
from diffusion_worker.media.values import Sound, SoundFormat
from diffusion_worker.request_error import refuse

_CONTAINERS = f"wav,aiff,mp3,aac,flac,ogg,{video_files.CONTAINERS}"
_FORMATS = "WAV, AIFF, MP3, AAC, FLAC, Ogg, M4A, MP4, MOV, WebM or Matroska"
_LOWEST_RATE, _HIGHEST_RATE = 1000, 384_000  # With these, a limit on the duration is one on memory too.


def has_pictures(file: BinaryIO, param: str, limits: Limits) -> bool:
    """Whether the file is a video. A song's cover does not make it one."""
    with _opened(
        file, param, limits, f"image, video or audio file. Send PNG, JPEG, WebP, {_FORMATS}"
    ) as container:
        return any(not stream.disposition & Disposition.attached_pic for stream in container.streams.video)


def read_sound(file: BinaryIO, param: str, limits: Limits, seconds: float) -> Sound | None:
    """The first `seconds` of the file's sound, or None if it has none. Surround sound becomes stereo."""
    with _opened(file, param, limits, f"{_FORMATS} file") as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream):
            return None
        if stream.codec_context is None:
            raise refuse(param, "holds sound that the worker cannot decode. Send it as WAV, MP3 or AAC.")
        frames = container.decode(stream)
        if (first := next(frames, None)) is None:
            return None
        if not _LOWEST_RATE <= (rate := first.sample_rate) <= _HIGHEST_RATE:
            raise refuse(param, f"has a sample rate of {rate} Hz. Use {_LOWEST_RATE} to {_HIGHEST_RATE}.")
        parts, room = [], round(seconds * rate)
        for part in _resampled(chain([first], frames), first.layout.nb_channels, rate):
            parts.append(part[:, :room])
            if (room := room - part.shape[1]) <= 0:
                break
    samples = np.concatenate(parts, axis=1)
    if not np.isfinite(samples).all():
        raise refuse(param, "has samples that are not finite.")
    # Mixing channels adds them up. Scaling keeps the loud parts from being clipped.
    return Sound(samples / max(1, np.abs(samples).max()), rate)


def convert(sound: Sound, wanted: SoundFormat) -> Sound:
    """The sound at the wanted rate. It keeps its channels, unless one is wanted."""
    samples = sound.samples.mean(axis=0, keepdims=True) if wanted.is_mono else sound.samples
    if sound.rate != wanted.rate:
        count = max(1, round(sound.seconds * wanted.rate))
        # The resampler's filter gives nothing for a sound that is shorter than itself.
        frame = as_frame(Sound(np.pad(samples, ((0, 0), (0, sound.rate))), sound.rate))
        resampled = np.concatenate(list(_resampled([frame], len(samples), wanted.rate)), axis=1)
        samples = resampled[:, :count].clip(-1, 1)
    return Sound(samples, wanted.rate)


def as_frame(sound: Sound) -> av.AudioFrame:
    samples = np.ascontiguousarray(sound.samples)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=_layout(len(samples)))
    frame.sample_rate, frame.pts = sound.rate, 0
    return frame


def _layout(channels: int) -> str:
    return "mono" if channels == 1 else "stereo"


def _resampled(frames: Iterable[av.AudioFrame], channels: int, rate: int) -> Iterator[Any]:
    """The frames' samples as float32 [channel, sample], in one channel or two."""
    resampler, form = av.AudioResampler("fltp", _layout(channels), rate), None
    for frame in frames:
        # A file that was joined from several may change its form, and a resampler takes only one.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from (part.to_ndarray() for part in resampler.resample(None))
            resampler = av.AudioResampler("fltp", _layout(channels), rate)
        frame.pts = None
        yield from (part.to_ndarray() for part in resampler.resample(frame))
    yield from (part.to_ndarray() for part in resampler.resample(None))


@contextmanager
def _opened(file: BinaryIO, param: str, limits: Limits, expected: str) -> Iterator[InputContainer]:
    """Whatever fails while the file is decoded becomes a 400. The file can be read again afterwards."""
    file.seek(0)
    try:
        with video_files.open_container(file, _CONTAINERS, limits) as container:
            yield container
    except (av.FFmpegError, OSError):
        raise refuse(param, f"is not a whole {expected}.") from None
    finally:
        file.seek(0)
