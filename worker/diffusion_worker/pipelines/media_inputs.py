"""One argument of a pipeline that takes files: its stand-in for a trial, and the form of its value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffusion_worker.media.values import Clip, Size, Sound, SoundFormat
from diffusion_worker.requests.capabilities import FileInput, MediaKind, ReferenceRules

UPLOADS = ("image", "mask_image")  # A request's names for its main image and its mask.
REFERENCE_FIELDS = ("frames", "image", "audio")  # A video has audio too, so it comes first.
_HUM = 220  # The pitch of a trial's sound, in Hz.


@dataclass(frozen=True)
class MediaInput:
    """An argument that takes images, video or sound, under the pipeline's own name for it."""

    name: str
    kind: MediaKind
    is_mask: bool
    required: bool  # It has no default. Many other inputs default to None and are needed all the same.
    list_only: bool  # Even one image, or one video, must come in a list.
    several: bool  # It takes any number of them for one output.
    aligned: bool  # A video with one frame for each frame of the output.
    tensor_only: bool
    condition_class: (
        Any  # The dataclass that holds one condition, or the base of those that hold a reference.
    )
    sound: SoundFormat | None = None  # Set for audio and for references.


@dataclass(frozen=True)
class Input:
    """A media argument of a pipeline, and how a request fills it."""

    media: MediaInput
    key: str  # Its name in a request.
    copies: int | None = None  # Set if each of several control models takes one image or video of it.
    needs_mode: bool = False
    excludes: frozenset[str] = frozenset()  # The arguments that cannot be given beside it.
    rules: ReferenceRules = field(default_factory=ReferenceRules)

    def describe(self, required: bool) -> FileInput:
        media = self.media
        return FileInput(
            argument=media.name,
            kind=media.kind,
            is_mask=media.is_mask,
            required=required,
            least=self.copies or 1,
            most=self.copies or (self.rules.most if media.several else 1),
            aligned=media.aligned,
            needs_mode=self.needs_mode,
            sound=media.sound,
            rules=self.rules,
            excludes=tuple(sorted(self.excludes)),
        )

    def blank(self, size: Size, frames: int, frame_rate: float) -> Any:
        """A request's value for a trial: a mask that selects everything, a hum, or else a plain colour.

        The colour is not grey, which is what pipelines put in place of an input that is absent.
        """
        if self.media.kind == "audio" and (wanted := self.media.sound):
            times = np.arange((frames + 0.5) / frame_rate * wanted.rate, dtype=np.float32) / wanted.rate
            return Sound(np.sin(2 * np.pi * _HUM * times)[None] / 2, wanted.rate)
        image = Image.new("L", size, "white") if self.media.is_mask else Image.new("RGB", size, "steelblue")
        item = [image] * frames if self.media.kind == "video" else image
        count = self.copies or 1
        return [item] * count if count > 1 or self.media.kind in ("condition", "reference") else item

    def items(self, value: Any) -> list[Any]:
        """The images, videos or sounds in a request's value."""
        is_list = isinstance(value[0] if self.media.kind == "video" else value, list)
        return value if is_list else [value]

    def to_argument(self, items: list[Any], settings: Sequence[Mapping[str, Any]] | None) -> Any:
        """The value that the pipeline takes. `settings` are those of each condition."""
        if self.media.kind == "condition":
            pairs = zip(items, settings or [{}] * len(items), strict=True)
            return [_condition(self.media.condition_class, *pair) for pair in pairs]
        if self.media.kind == "reference":
            return [_reference(self.media.condition_class, item) for item in items]
        if self.media.kind == "audio" and (wanted := self.media.sound):
            items = [_waveform(sound)[0] if wanted.is_mono else _waveform(sound) for sound in items]
        elif self.media.tensor_only:
            return _tensor(items[0] if self.media.kind == "video" else items, self.media.is_mask)
        return items if self.copies or self.media.list_only else items[0]


def with_request_keys(media: Sequence[MediaInput]) -> list[Input]:
    """Give each of a pipeline's media arguments the name that it has in a request."""
    keys = {}
    for key, is_mask in zip(UPLOADS, (False, True), strict=True):
        names = [arg.name for arg in media if arg.kind == "image" and arg.is_mask == is_mask]
        # An upload goes to the argument of its own name, or else to the only one of its kind.
        if key in names or len(names) == 1:
            keys[key if key in names else names[0]] = key
    # The name of a list of conditions is left to their settings, which come in extra_params.
    keys |= {arg.name: f"{arg.name}_files" for arg in media if arg.kind == "condition"}
    return [Input(arg, keys.get(arg.name, arg.name)) for arg in media]


def _condition(condition_class: Any, item: Any, settings: Mapping[str, Any]) -> Any:
    names = {each.name for each in fields(condition_class)}
    name = "frames" if "frames" in names else "video" if isinstance(item, list) else "image"
    return condition_class(**{name: item}, **settings)


def reference_classes(base: Any) -> dict[str, Any]:
    """The dataclasses that derive from `base`, each under the field that holds its frames, image or audio."""
    found = {}
    for each in filter(is_dataclass, base.__subclasses__()):
        names = {one.name for one in fields(each)}
        found[next((name for name in REFERENCE_FIELDS if name in names), "")] = each
    return found


def _reference(base: Any, item: Image.Image | Clip | Sound) -> Any:
    classes = reference_classes(base)
    if isinstance(item, Image.Image):
        return classes["image"](image=item)
    sound = item.sound if isinstance(item, Clip) else item
    audio = {"audio": _waveform(sound), "sample_rate": sound.rate} if sound else {}
    if isinstance(item, Clip):
        return classes["frames"](frames=item.frames, fps=item.rate, **audio)
    return classes["audio"](**audio)


def _waveform(sound: Sound) -> torch.Tensor:
    """A copy, as [channel, sample]. A request may be run again."""
    return torch.tensor(sound.samples)


def _tensor(frames: list[Image.Image], is_mask: bool) -> torch.Tensor:
    """A video as [1, channel, frame, height, width]. Colours run up to 1, and masks up to 255."""
    levels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(frame)) for frame in frames])).float()
    return (levels if is_mask else levels / 255).permute(3, 0, 1, 2)[None]
