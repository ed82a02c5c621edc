"""Call forms: the ways to call a pipeline, by which images and videos it is given and under which names.

A request names its main uploads `image` and `mask_image`, whatever the pipeline calls them, and these decide
its task. Further inputs have the pipeline's own names. A form may also call a task pipeline: another class,
such as the one for Img2Img, that shares the loaded pipeline's components.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from diffusion_worker.compat import pipeline_repairs
from diffusion_worker.media import scaling
from diffusion_worker.media.values import Size
from diffusion_worker.pipelines.media_inputs import UPLOADS, Input
from diffusion_worker.requests.capabilities import FileInput, Parameter, Task
from diffusion_worker.requests.tasks import task_for


@dataclass(frozen=True)
class CallForm:
    """A pipeline, with the media inputs that one kind of call gives it."""

    pipeline: Any
    declared: Mapping[str, Parameter]  # The arguments that such a call can honour.
    inputs: tuple[Input, ...] = ()  # Every such call has these.
    optional: tuple[Input, ...] = ()
    needs_negative: bool = False  # The pipeline fails on its default negative_prompt, so it gets "".
    chunks_prompts: bool = False  # A long prompt is encoded in chunks: see `prompts/long_prompts.py`.
    workflow: str | None = None  # Set if the pipeline itself declares that it takes such a call.
    unused: frozenset[str] = frozenset()  # The components that only other workflows run.

    @property
    def task(self) -> Task:
        return task_for({arg.key for arg in self.inputs})

    @property
    def takes_size(self) -> bool:
        """Whether a request can give a width and a height: as arguments, or as the size of its image."""
        return "width" in self.declared or self.task != "generate"

    def file_inputs(self) -> dict[str, FileInput]:
        return {arg.key: arg.describe(required=arg in self.inputs) for arg in (*self.inputs, *self.optional)}

    def parameters(self) -> dict[str, Parameter]:
        """The pipeline's arguments, under the names that a request gives them."""
        keys = {arg.media.name: arg.key for arg in self.inputs if arg.key in UPLOADS}
        declared = {keys.get(name, name): parameter for name, parameter in self.declared.items()}
        if any(arg.media.aligned for arg in self.inputs):  # The pipeline may go by the length of its video.
            declared.setdefault("num_frames", Parameter(frozenset({"int"})))
        return declared

    def with_each_choice_of(self, inputs: Sequence[Input]) -> list[Self]:
        """This form with every plausible choice of the inputs, simplest first."""
        image, mask = ([arg for arg in inputs if arg.key == key] for key in UPLOADS)
        others = [arg for arg in inputs if arg.key not in UPLOADS]
        choices = [
            [*uploads, *further]
            for further, uploads in product(
                ([], *([other] for other in others), others), ([], image, image + mask)
            )
        ]
        chosen = (tuple(arg for arg in inputs if arg in choice or arg.media.required) for choice in choices)
        return [
            replace(self, inputs=given, optional=tuple(arg for arg in others if arg not in given))
            for given in dict.fromkeys(chosen)
        ]

    def extends_a_video(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the output is the request's video, followed by the frames that it asks for."""
        return "video" in arguments and "overlap_history" in self.declared

    def with_own_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A request's arguments, with its images and videos in the form that the pipeline takes them."""
        own, size = dict(arguments), None
        tuples = (name for name in own if name in self.declared and self.declared[name].is_tuple)
        own |= {name: tuple(own[name]) for name in tuples if isinstance(own[name], list)}
        if "num_frames" not in self.declared:
            own.pop("num_frames", None)
        if "max_area" in self.declared and "width" in own:  # Such a pipeline scales any size to that area.
            own.setdefault("max_area", own["width"] * own["height"])
        if "width" in own and "width" not in self.declared:  # Such a pipeline goes by the size of its image.
            size = Size(own.pop("width"), own.pop("height"))
        for arg in (arg for arg in (*self.inputs, *self.optional) if arg.key in own):
            items = arg.items(own.pop(arg.key))
            if size and arg.key in UPLOADS:
                items = [scaling.resize(image, size) for image in items]
            if arg.key == "image" and _takes_alpha(self.pipeline):
                items = [image.convert("RGBA") for image in items]
            own[arg.media.name] = arg.to_argument(items, own.get(arg.media.name))
        if own.get("sigmas") is not None:
            own["sigmas"] = pipeline_repairs.custom_sigmas(self.pipeline, own["sigmas"])
        if self.needs_negative:
            own.setdefault("negative_prompt", "")
        return own


def unknown_schedules(pipeline: Any) -> set[str]:
    """The kinds of custom schedule that the pipeline's scheduler does not take."""
    method = getattr(getattr(pipeline, "scheduler", None), "set_timesteps", None)
    return {"sigmas", "timesteps"} - inspect.signature(method).parameters.keys() if method else set()


def _takes_alpha(pipeline: Any) -> bool:
    config = getattr(getattr(pipeline, "vae", None), "config", {})
    return bool(config.get("input_channels", config.get("in_channels")) == 4)
