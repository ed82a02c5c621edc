"""Turns what a pipeline returns into 8-bit pixels, and checks that they are what the request asked for.

These are the last checks that keep a wrong image from reaching the client.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from diffusion_worker.media.values import Size, VideoWithSound
from diffusion_worker.request_error import RequestError

log = logging.getLogger(__name__)
VIDEO_FIELDS = ("frames", "video", "videos")
SOUND_FIELDS = ("audio", "sound")
_OVERSHOOT = 0.1  # Resampling can leave values a little below 0 or above 1.
_STRIP_ROWS = 64  # Pixels become bytes in strips that fit the CPU's cache, so that no float is copied to RAM.


@dataclass(frozen=True)
class Output:
    """What one call of a pipeline made."""

    pixels: NDArray[Any]  # [image or frame, height, width, channel]
    video: bool
    withheld: bool
    prepared: Mapping[str, Any]  # The size and length that the pipeline made latents for, if it showed them.
    sound: NDArray[Any] | None = None  # [channel, sample]

    @classmethod
    def of(
        cls, made: Any, field: str | None, prepared: Mapping[str, Any], sound: Any, withheld: bool
    ) -> Self:
        """`made` and `sound` may be tensors or lists. `field` is the pipeline's name for `made`."""
        pixels = _to_array(made)
        if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
            raise ValueError(f"its output has the shape {pixels.shape}, which is neither images nor video")
        video = field in VIDEO_FIELDS or (pixels.ndim == 5 and field != "images")
        if sound is not None:
            sound = _to_array(sound)
            sound = sound.reshape(-1, sound.shape[-1])
        return cls(pixels.reshape(-1, *pixels.shape[-3:]), video, withheld, prepared, sound)

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[2], self.pixels.shape[1])

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(frame).all() for frame in self.pixels)

    @property
    def extent(self) -> dict[str, int]:
        """Its size and length, under the names that a request asks for them by."""
        return self.size._asdict() | {"num_frames": len(self.pixels)}

    def was_overridden(self, asked: Mapping[str, Any]) -> bool:
        """Whether it falls short of what was asked, and its latents already showed that it would."""
        made = self.extent
        shown_by_latents = all(self.prepared.get(name) == made[name] for name in asked if name in made)
        return shown_by_latents and shortfall(asked, made) is not None


def _to_array(value: Any) -> NDArray[Any]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], np.ndarray):
        return value[0][None]  # `asarray` would copy it.
    if isinstance(value, list) and value and all(isinstance(v, np.ndarray) and v.ndim == 4 for v in value):
        return np.concatenate(value)[None]  # Qwen-Image-Layered deals its layers out in unequal groups.
    return np.asarray(value.float().cpu() if isinstance(value, torch.Tensor) else value)


def with_sound(frames: NDArray[np.uint8], sound: NDArray[Any], sample_rate: int) -> VideoWithSound:
    if not np.isfinite(sound).all():
        raise _not_finite("sound")
    return VideoWithSound(frames, sound.clip(-1, 1).astype(np.float32), sample_rate)


def shortfall(asked: Mapping[str, Any], made: Mapping[str, Any]) -> RequestError | None:
    """The error to send if the pipeline made another size, or fewer frames, than was asked for."""
    size, own = Size.of(asked), Size.of(made)
    if size and own and size != own:
        return RequestError(
            400, f"size {size} cannot be made: this model makes {own} of it. Try {own}.", "size"
        )
    frames, own_frames = asked.get("num_frames"), made.get("num_frames")
    if frames and own_frames and own_frames < frames:
        message = f"num_frames is {frames}, and this model makes only {own_frames} of them. Try {own_frames}."
        return RequestError(400, message, "num_frames")
    return None


def checked(output: Output, asked: Mapping[str, Any], whole: bool = False) -> NDArray[Any]:
    """Return the pixels that were asked for, or raise if the pipeline quietly made something else.

    With `whole`, frames beyond the number that was asked for are kept.
    """
    if output.withheld:
        raise RequestError(
            400, "The model's safety checker withheld an image.", "prompt", "moderation_blocked"
        )
    if output.video and not len(output.pixels):
        raise RequestError(400, "num_frames is too few: this model made no frame. Raise it.", "num_frames")
    if refusal := shortfall(asked, output.extent):
        raise refusal
    # Some models work in whole chunks of frames.
    return output.pixels if whole else output.pixels[: asked.get("num_frames")]


def to_uint8(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise _not_finite("output")
    are_normals = (low < 0 or high > 1) and all(map(_is_unit_vectors, pixels))
    if not are_normals and (low < -_OVERSHOOT or high > 1 + _OVERSHOOT):  # They would wrap around as bytes.
        message = f"The model's output runs from {low:.3g} to {high:.3g}, which an 8-bit image cannot hold."
        raise RequestError(500, message, code="GenerationFailed")
    levels = np.empty(pixels.shape, np.uint8)
    for frame, top in product(range(len(pixels)), range(0, pixels.shape[1], _STRIP_ROWS)):
        strip = np.s_[frame, top : top + _STRIP_ROWS]
        # A normal map stores its vectors as values from 0 to 1.
        values = ((pixels[strip] + 1) / 2 if are_normals else pixels[strip]) * 255
        if low < 0 or high > 1:
            values.clip(0, 255, out=values)
        values.round(out=values)
        # A pipeline's channels lie apart in memory, and numpy is slow to interleave them all at once.
        for channel in range(pixels.shape[-1]):
            levels[strip][..., channel] = values[..., channel]
    return levels


def _not_finite(what: str) -> RequestError:
    message = f"The model's {what} is not finite."
    log.error("%s float16 may have overflowed: try model.dtype: bfloat16.", message)
    return RequestError(500, message, code="GenerationFailed")


def _is_unit_vectors(frame: NDArray[Any]) -> bool:
    return frame.shape[-1] == 3 and np.allclose(np.linalg.norm(frame, axis=-1), 1, atol=0.05)
