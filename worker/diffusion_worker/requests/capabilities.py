"""What a request may ask of a pipeline. A rank finds it out, and the server checks requests against it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from diffusion_worker.media.values import RequestSize, Size, SoundFormat

# What a request starts from besides its prompt: nothing, an image, or an image and a mask. A task may take
# further inputs, such as a control image or a video: see `FileInput`.
Task = Literal["generate", "edit", "inpaint"]
# A condition is an image or a video, with settings of its own such as its position and its strength. A
# reference is an image, a video or a sound.
MediaKind = Literal["image", "video", "audio", "condition", "reference"]
MAX_REFERENCES = 16  # Files in one field, as in OpenAI's API.
# Maps the unusual names that some pipelines give an argument to its usual name.
ALIASES = {"video_length": "num_frames", "frames": "num_frames"}
# What a request may change that is no argument of a pipeline: see `pipelines/request_settings.py`.
SETTINGS = ("flow_shift", "boundary_ratio", "vae_use_tiling", "vae_use_slicing")
# What the worker uses an argument for. An edit runs only the `share_of_steps` of its steps. A pipeline that
# chooses a length keeps it within the seconds of `longest`.
Role = Literal["count", "frame_rate", "longest", "share_of_steps"]
# What a number counts, and so which limit applies to it.
Unit = Literal["timestep", "steps", "frames", "repeats", "pixels", "side", "tokens", "images"]
# What a value in extra_params must be. Outside of 0 to 1, a fraction gives no error, but noise or NaN.
Rule = Unit | Literal["positive", "not_negative", "fraction", "falling", "template", "text"]


@dataclass(frozen=True)
class Parameter:
    """An argument of a pipeline. `kinds` are the plain types that it takes, such as int and list[float]."""

    kinds: frozenset[str]
    default: Any = None
    required: bool = False
    fields: Mapping[str, "Parameter"] = field(default_factory=dict)  # Of an object whose keys are known.
    choices: int | None = None  # If set, it indexes a table of this length. On a GPU, a wrong index is fatal.
    is_tuple: bool = False  # The pipeline takes a tuple where a request has a list.
    length: int | None = None  # The number of items, if the tuple's type gives one.
    off_up_to: float = 1  # As a guidance scale, it gives no guidance at this value or below.
    refusal: str | None = None  # Why this deployment cannot turn such a flag on.
    needs: frozenset[str] = frozenset()  # If there are any, it is read only beside one of these arguments.
    # `pipelines/argument_names.py` fills in the rest.
    role: Role | None = None
    extra_kinds: frozenset[str] = frozenset()  # Those of `kinds` that extra_params may give it.
    rules: frozenset[Rule] = frozenset()
    key_rules: Mapping[Rule, str] = field(default_factory=dict)  # For unknown keys: see `matching_rules`.

    def is_read(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a call with these arguments, under the pipeline's own names, reads this one."""
        given = (arguments.get(name) for name in self.needs)
        return not self.needs or any(value is not None and value is not False for value in given)


def matching_rules(name: str, patterns: Mapping[Rule, str]) -> frozenset[Rule]:
    """The rules whose regular expression is found in a name."""
    return frozenset(rule for rule, pattern in patterns.items() if re.search(pattern, name))


def argument_for(role: Role, parameters: Mapping[str, Parameter]) -> str | None:
    return next((name for name, parameter in parameters.items() if parameter.role == role), None)


@dataclass(frozen=True)
class ReferenceRules:
    """Which mixed references a pipeline takes. The defaults allow any."""

    most: int = MAX_REFERENCES
    most_of_kind: Mapping[str, int] = field(default_factory=dict, hash=False)  # By image, video or audio.
    least_seconds: float = 0  # Of each video and each sound.
    most_seconds: float = math.inf  # Of all videos together, and of all sounds.
    most_aspect_ratio: float = math.inf  # The long side of an image or a video, over its short one.
    takes_audio_alone: bool = True


@dataclass(frozen=True)
class FileInput:
    """An argument of a pipeline that a request fills with files.

    In `RequestParams.arguments` an image is a PIL image, a video is a list of those, and several of either
    are a list. Audio is a `Sound`, and a video among references is a `Clip`. Conditions and references are
    always a list.
    """

    argument: str  # The pipeline's name for it.
    kind: MediaKind
    is_mask: bool = False
    required: bool = False
    least: int = 1  # How many images or videos it takes, if it is given.
    most: int = 1
    aligned: bool = False  # A video with one frame for each frame of the output.
    needs_mode: bool = False  # The pipeline ignores it in its default `mode`.
    sound: SoundFormat | None = None  # Set for audio and for references.
    rules: ReferenceRules = ReferenceRules()  # For the kind "reference".
    excludes: tuple[str, ...] = ()  # The arguments that cannot be given beside it.
    # `pipelines/argument_names.py` fills in the rest.
    takes_references: bool = False  # It takes any number of images that the output is to draw on.
    shape_priority: int | None = 0  # The output takes the shape of the image with the lowest, if any has one.
    covers_main_image: bool = False  # The pipeline stretches it to the main image, like a control image.
    keeps_shape: bool = False  # An aligned video that is not stretched to the output, like a crop of a face.
    is_resampled: bool = False  # An aligned video that gets the output's frame rate, and does not set it.
    takes_latent_frames: bool = False  # The output needs a latent frame for each of its images.

    @property
    def is_soundtrack(self) -> bool:
        """Whether it is the sound that the video is made to."""
        return self.kind == "audio" and self.most == 1


@dataclass(frozen=True)
class ModelSettings:
    """What a model's publisher runs it with. None leaves the choice to the pipeline."""

    steps: int | None = None
    guidance: float | None = None
    guidance_2: float | None = None  # For the second of two experts.
    # If set, guidance is the argument true_cfg_scale, which does nothing without a negative prompt.
    negative_prompt: str | None = None
    size: str | None = None
    frames: int | None = None
    fps: int | None = None
    # Any other arguments, by the pipeline's own names.
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Recognised:
    """A model's row in the table of known models, and how it was found."""

    name: str
    by: Literal["configs", "name"]
    settings: ModelSettings
    distilled: bool = False
    without_loras: ModelSettings | None = field(default=None, compare=False)  # See `few_steps.py`.

    @property
    def as_json(self) -> dict[str, str]:
        return {"name": self.name, "by": self.by}


@dataclass(frozen=True)
class Capacity:
    """How large a request the device is expected to have room for."""

    measured: RequestSize
    scale: float  # The largest request, as a multiple of the measured one.

    def offer(self, most_pixels: int, most_frames: int) -> RequestSize:
        """The largest single image or video that is expected to fit. A video gets longer before larger."""
        pixels, frames, images = self.measured
        longest = max(frames, min(most_frames, int(frames * self.scale * images)))
        return RequestSize(
            max(pixels, min(most_pixels, int(pixels * self.scale * images * frames / longest))), longest, 1
        )


@dataclass(frozen=True)
class PipelineCapabilities:
    """What a request may ask of a pipeline, as the warm-up found it.

    With this, the server can refuse a bad request without asking a rank.
    """

    video: bool
    tasks: Mapping[Task, Mapping[str, Parameter]]  # The pipeline's arguments for each task that it can do.
    # The files that each task takes, under their keys in `RequestParams.arguments`.
    inputs: Mapping[Task, Mapping[str, FileInput]]
    size_step: int  # A width or height must be a multiple of this.
    frame_step: int  # The number of frames must be one more than a multiple of this.
    min_frames: int
    default_size: Size | None  # The pipeline's own. `requests/defaults.py` says what a request gets.
    only_size: Size | None  # Set if the pipeline can make no other size.
    chooses_size: bool  # It picks a size from the shape of the upload, whatever a request asks for.
    largest_side: int | None
    max_tokens: int | None  # The upper limit of max_sequence_length.
    ignores_guidance: bool  # guidance_scale has no effect.
    classes: int  # How many classes a class-conditional model has.
    labels: Mapping[str, int]  # The class number of each label of such a model.
    sound: bool = False  # Its videos have sound by default.
    enlargement: float = 1  # An upscaler's output has sides this many times as long as its image's.
    trained_size: Size | None = None  # The size that its config gives, which stands in for `default_size`.
    never_guides: bool = False  # guidance_scale has no effect, and there is no true_cfg_scale either.
    settings: Mapping[str, float] = field(default_factory=dict)  # Its own value of each that has an effect.
    most_frames: int | None = None  # The longest video that it can make.
    chooses_length: bool = False  # Without num_frames, the length follows from the prompt or from a sound.
    frame_rate: float | None = None  # Set if it makes its frames and their sound for one rate alone.
    known: Recognised | None = None
    capacity: Capacity | None = None  # Set if the rank has measured its memory.

    @property
    def guidance_argument(self) -> str:
        """The argument that `serving.defaults.guidance` and the table of known models set."""
        takes_it = any("true_cfg_scale" in parameters for parameters in self.tasks.values())
        by_true_cfg = takes_it and self.known and self.known.settings.negative_prompt is not None
        return "true_cfg_scale" if by_true_cfg else "guidance_scale"
