"""Decodes one uploaded video, a frame at a time, so that its reader can scale each before the next comes.

A video is one MP4, MOV, WebM, Matroska or GIF file, or else image files that are its frames. Decoding is
slow, and must not run on the event loop: see `supervisor/admission.py`.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import reduce
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer
from PIL import Image, ImageChops, UnidentifiedImageError

from diffusion_api.spec import Limits
from diffusion_worker.media import scaling
from diffusion_worker.media.image_files import FORMATS, read_image, read_mask
from diffusion_worker.request_error import RequestError, refuse

# FFmpeg also reads playlists, which would make it open the paths and URLs that they name.
CONTAINERS = "mov,matroska,gif"
_PADDING = 2  # A codec counts the pixels of whole blocks, so its own limit must leave room.


class Video(NamedTuple):
    """The frames of a video, upright. They are RGB, or greyscale for a mask."""

    frames: Iterator[Image.Image]
    rate: float | None = None


def is_image(file: BinaryIO, param: str) -> bool:
    """Whether the file begins as an image does. If not, it may be a video."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            animated = image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
    except Exception as error:  # `read_image` names what is wrong with a damaged or a huge image.
        return not isinstance(error, UnidentifiedImageError)
    finally:
        file.seek(0)
    if animated:
        raise refuse(param, "is an animated image. Send it as an MP4, WebM or GIF file.")
    return True


@contextmanager
def opened(files: Sequence[BinaryIO], param: str, limits: Limits, is_mask: bool) -> Iterator[Video]:
    """A video that has at least one frame. Whatever fails while it is decoded becomes a 400."""
    if all(is_image(file, param) for file in files):
        yield Video(_stills(files, param, limits, is_mask))
        return
    if len(files) > 1:
        raise refuse(param, "must be one video file, or image files that are its frames.")
    try:
        with open_container(files[0], CONTAINERS, limits) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise refuse(param, "holds no video that the worker can decode. Send H.264 in an MP4.")
            _check_pixels(stream.width, stream.height, param, limits)
            stream.codec_context.options = _codec_options(limits)
            with closing(_decoded(container.decode(stream), stream, param, limits, is_mask)) as frames:
                yield Video(frames, float(stream.average_rate or stream.guessed_rate or 0) or None)
    except (av.FFmpegError, OSError):
        raise _unreadable(param, limits) from None


def open_container(file: BinaryIO, formats: str, limits: Limits) -> InputContainer:
    """Open a file whose format is among FFmpeg's `formats`. Opening may already decode a frame."""
    allowed = {"format_whitelist": formats}
    return av.open(
        file, "r", options=_codec_options(limits), container_options=allowed, metadata_errors="ignore"
    )


def _codec_options(limits: Limits) -> dict[str, str]:
    return {"max_pixels": str(_PADDING * limits.max_upload_pixels)}


def _stills(files: Sequence[BinaryIO], param: str, limits: Limits, is_mask: bool) -> Iterator[Image.Image]:
    for file in files:
        image = (
            read_mask(file, param, limits, may_be_empty=True) if is_mask else read_image(file, param, limits)
        )
        yield image.pixels


def _decoded(
    frames: Iterator[av.VideoFrame], stream: av.VideoStream, param: str, limits: Limits, is_mask: bool
) -> Generator[Image.Image, None, None]:
    widening, image = stream.sample_aspect_ratio or 1, None
    try:
        for frame in frames:
            width = max(1, round(frame.width * widening))  # Some files have pixels that are not square.
            _check_pixels(max(width, frame.width), frame.height, param, limits)
            image = scaling.resize(frame.to_image(), (width, frame.height))
            image = image.rotate(frame.rotation, expand=True)  # Phones store an upright video on its side.
            yield reduce(ImageChops.lighter, image.split()) if is_mask else image
    except av.FFmpegError:
        raise _unreadable(param, limits) from None
    if image is None:
        raise _unreadable(param, limits)


def _check_pixels(width: int, height: int, param: str, limits: Limits) -> None:
    if width * height > limits.max_upload_pixels:
        limit = f"this deployment's limit of {limits.max_upload_pixels} pixels"
        raise refuse(param, f"has frames of more than {limit}. Scale it down.")


def _unreadable(param: str, limits: Limits) -> RequestError:
    frames = f"with frames of at most {limits.max_upload_pixels} pixels"
    return refuse(param, f"is not a whole MP4, MOV, WebM, Matroska or GIF file {frames}.")
