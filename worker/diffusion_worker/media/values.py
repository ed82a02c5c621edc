"""The plain values that describe an image, a video or a sound."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Size(NamedTuple):
    """The size of an image or a frame, in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split("x")))

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self | None:
        """The size that a call's arguments give, if they give one."""
        sides = [arguments.get(name) for name in cls._fields]
        return cls(*sides) if all(isinstance(side, int) for side in sides) else None  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Sound:
    """A decoded sound, in one channel or two."""

    samples: Any  # float32 from -1 to 1, as [channel, sample]
    rate: int

    @property
    def seconds(self) -> float:
        return float(self.samples.shape[1] / self.rate)


@dataclass(frozen=True)
class SoundFormat:
    """The form in which a pipeline takes sound."""

    rate: int
    is_mono: bool = False  # If not, it takes one channel or two.


@dataclass(frozen=True, eq=False)
class Clip:
    """An uploaded video that keeps its own frame rate and its sound."""

    frames: list[Any]  # PIL images.
    rate: float
    sound: Sound | None

    @property
    def seconds(self) -> float:
        return len(self.frames) / self.rate


@dataclass(frozen=True)
class VideoWithSound:
    """What a pipeline that also makes sound gives in place of pixels. `encode_video` takes either."""

    frames: Any  # uint8, as [frame, height, width, channel]
    samples: Any  # float32 from -1 to 1, as [channel, sample]
    sample_rate: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its frames."""
        return tuple(self.frames.shape)


class RequestSize(NamedTuple):
    """How much a request asks for."""

    pixels: int  # Of one image or frame.
    frames: int
    images: int
