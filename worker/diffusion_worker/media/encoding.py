"""Encodes results as image files or MP4."""

import base64
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from PIL import Image

from diffusion_worker.media import audio_files, png
from diffusion_worker.media.values import Sound, VideoWithSound

_MOST_ENCODERS = 4
_AAC_RATE = 48_000  # AAC has only some rates, and this is the one that video uses.
# Equal frames must give an equal file on every node. x264's result depends on its number of threads, and
# without cpu-independent its AVX-512 code gives another file at each run.
_X264 = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1:threads=8:sliced-threads=0"}
_SAME_ON_EVERY_CPU = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


def encode_images(pixels: Any, output_format: str, quality: int | None) -> list[str]:
    """Each image as a file in base64. The encoders release the GIL, so several images go side by side."""
    encode = partial(_encode_image, output_format, 95 if quality is None else quality)
    if len(pixels) == 1:
        return [encode(pixels[0])]
    with ThreadPoolExecutor(_MOST_ENCODERS, "encoder") as threads:
        return list(threads.map(encode, pixels))


def _encode_image(output_format: str, quality: int, pixels: Any) -> str:
    if output_format == "png":
        return base64.b64encode(png.encode(pixels)).decode()
    image, buffer = _image(pixels), io.BytesIO()
    (_opaque(image) if output_format == "jpeg" else image).save(buffer, output_format, quality=quality)
    return base64.b64encode(buffer.getbuffer()).decode()


def _image(pixels: Any) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _opaque(image: Image.Image) -> Image.Image:
    """The image on a white background, for formats that have no transparency."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def encode_video(video: Any, fps: float) -> bytes:
    """An MP4 of a request's result, which is frames or a `VideoWithSound`."""
    frames = video.frames if isinstance(video, VideoWithSound) else video
    # With the index first, a player can start before the download ends. FFmpeg moves it only in a real file.
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        with av.open(file.name, "w", options={"movflags": "+faststart"}) as container:
            stream = _add_video_stream(container, frames, fps)
            if isinstance(video, VideoWithSound):
                _add_sound(container, video, len(frames) / fps)
            converter = VideoReformatter()
            for frame in frames:
                rgb = frame if frame.shape[-1] == 3 else np.asarray(_opaque(_image(frame)).convert("RGB"))
                planes = converter.reformat(
                    av.VideoFrame.from_ndarray(rgb, format="rgb24"),
                    format=stream.pix_fmt,
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=_SAME_ON_EVERY_CPU,
                )
                container.mux(stream.encode(planes))
            container.mux(stream.encode())
        return file.read()


def _add_video_stream(container: OutputContainer, frames: Any, fps: float) -> av.VideoStream:
    """An H.264 stream that is tagged as BT.709. Without tags, a player guesses the colours from the size."""
    stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=dict(_X264))
    assert isinstance(stream, av.VideoStream)
    stream.height, stream.width = frames.shape[1:3]
    stream.pix_fmt = "yuv444p" if stream.width % 2 or stream.height % 2 else "yuv420p"
    codec = stream.codec_context
    codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    return stream


def _add_sound(container: OutputContainer, video: VideoWithSound, seconds: float) -> None:
    """Add an AAC track that ends with the last frame, at the latest."""
    samples = video.samples[:, : round(seconds * video.sample_rate)]
    frame = audio_files.as_frame(Sound(samples, video.sample_rate))
    stream = container.add_stream("aac", rate=_AAC_RATE, layout=frame.layout.name)
    assert isinstance(stream, av.AudioStream)
    container.mux([*stream.encode(frame), *stream.encode()])
