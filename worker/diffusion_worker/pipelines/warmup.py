"""The warm-up: finds a call that a pipeline accepts, and learns from it what requests may ask.

A pipeline does not declare which inputs it really needs, or which sizes and lengths it can make. So the
warm-up makes guesses. A guess is a call form (`call_forms.py`) and a shape: a size, a length and a number of
steps. The spec's shape comes first, then small ones, and last the pipeline's own defaults, which are slow.
"""

import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import Serving
from diffusion_worker.media.values import Size
from diffusion_worker.pipelines import blame, geometry, introspection
from diffusion_worker.pipelines.adapter import PipelineAdapter
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.dimensions import Dimensions
from diffusion_worker.pipelines.geometry import ROUND_SIDE, Geometry, odd_size, round_up
from diffusion_worker.pipelines.media_inputs import Input
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.pipelines.trials import Shape, few_frames, trial_arguments
from diffusion_worker.platforms.errors import is_out_of_memory
from diffusion_worker.requests.capabilities import ALIASES, PipelineCapabilities, Task

log = logging.getLogger(__name__)
_SMALL_LATENT_SIDE = 8


@dataclass(frozen=True)
class FailedGuess:
    """A guess that failed. `reach` orders such guesses by how far into the pipeline's code they got."""

    error: str
    trace: str
    reach: tuple[int, ...]
    in_model: bool  # It failed in a model's computation, and not in the pipeline's own checks.


@dataclass(frozen=True)
class WarmUpResult:
    """What the warm-up learnt: how to call the pipeline for each task, and what it can make."""

    forms: dict[Task, CallForm]
    geometry: Geometry
    capabilities: PipelineCapabilities
    # Set if no guess worked: the error of the one that got furthest. The other fields then come from
    # what the pipeline declares, and from its configs.
    error: str | None = None


class WarmUp:
    """The search for a call that one pipeline accepts.

    `call` runs the pipeline, and `check_device` raises if the device no longer works after an error.
    """

    def __init__(
        self,
        adapter: PipelineAdapter,
        dimensions: Dimensions,
        serving: Serving,
        call: Callable[[CallForm, Geometry, Mapping[str, Any]], Output],
        check_device: Callable[[Exception], None],
    ) -> None:
        self._adapter, self._dimensions, self._pipeline = adapter, dimensions, dimensions.pipeline
        self._call, self._check_device = call, check_device
        self._defaults, self._declared = serving.defaults, adapter.parameters
        self._params = {ALIASES.get(name, name): value for name, value in serving.warmup.params.items()}
        self._geometry = Geometry(dimensions.size_step, min_frames=dimensions.min_frames)
        scale, step = dimensions.latent_scale, dimensions.size_step
        small = round_up(_SMALL_LATENT_SIDE * scale, 2 * step)
        self._sides = list(dict.fromkeys((small, round_up(4 * small, math.lcm(ROUND_SIDE, step)))))
        self._tried: dict[str, Output | FailedGuess] = {}

    def run(self, small_first: bool) -> WarmUpResult:
        """Try guesses until one works. With `small_first`, small sizes come before the spec's own."""
        candidates = self._adapter.call_forms(self._pipeline)
        result = self._search(candidates, small_first)
        if not result and "negative_prompt" in self._declared and self._fails_on_its_prompts():
            result = self._search([replace(form, needs_negative=True) for form in candidates], small_first)
        return result or self._from_declarations(candidates)

    def _search(self, candidates: list[CallForm], small_first: bool) -> WarmUpResult | None:
        for shape in self._shapes(small_first):
            for form in candidates:
                if isinstance(output := self._try(form, shape, self._geometry), Output):
                    return self._learn(form, shape, output, candidates)
        return None

    def _shapes(self, small_first: bool) -> Iterator[Shape]:
        """The shapes to guess, in the order in which they are tried."""
        defaults, short = self._defaults, few_frames(self._dimensions)
        sizes = [
            odd_size(self._sides[0], self._geometry.size_step),
            *(Size(side, side) for side in self._sides),
        ]
        small = [Shape(size, short) for size in sizes]
        size = Size.of(self._params) or (Size.parse(defaults.size) if defaults.size else None)
        frames = self._params.get("num_frames", defaults.frames)
        steps = self._params.get("num_inference_steps")
        given = [Shape(size or sizes[0], frames or short, steps or 2)] if size or frames or steps else []
        yield from [*small, *given] if small_first else [*given, *small]
        yield Shape(size or sizes[-1], frames or short, steps or defaults.steps)
        lengths = [frames or short, self._dimensions.trained_frames or short, None]
        yield from (Shape(sizes[1], length) for length in lengths)
        if trained := self._dimensions.trained_size:
            yield from (Shape(trained, length, 2 if length else 4) for length in lengths)
        if not self._fails_at_any_shape():
            yield from (Shape(None, length, 2 if length else 4) for length in lengths)

    def _failed_guesses(self) -> list[FailedGuess]:
        return [guess for guess in self._tried.values() if isinstance(guess, FailedGuess)]

    def _fails_on_its_prompts(self) -> bool:
        return any(
            "in encode_prompt" in guess.trace and "NoneType" in guess.error
            for guess in self._failed_guesses()
        )

    def _fails_at_any_shape(self) -> bool:
        """Whether several guesses failed at the same line of a model.

        A guess at full size would then fail there too, and take much longer to do so.
        """
        failed = self._failed_guesses()
        furthest = max(failed, key=lambda guess: guess.reach)
        return furthest.in_model and sum(guess.reach == furthest.reach for guess in failed) > 1

    def _try(self, form: CallForm, shape: Shape, assumed: Geometry) -> Output | FailedGuess:
        """Run one guess. If an earlier guess made the same call, return its result instead."""
        arguments = trial_arguments(form, self._dimensions, self._params, shape)
        if self._defaults.guidance is not None and "guidance_scale" in form.parameters():
            arguments.setdefault("guidance_scale", self._defaults.guidance)
        key = repr((type(form.pipeline), form.needs_negative, _without_pixels(assumed.to_ask(arguments))))
        if key not in self._tried:
            try:
                self._tried[key] = self._call(form, assumed, arguments)
            except Exception as error:
                if isinstance(error, Failure) or is_out_of_memory(error):
                    raise
                self._tried[key] = self._to_failed_guess(error)
                log.debug("The warm-up's guess %s failed: %s", key, describe(error))
        return self._tried[key]

    def _to_failed_guess(self, error: Exception) -> FailedGuess:
        """Describe a guess's error. Raises a Failure instead if no other guess could avoid it."""
        self._check_device(error)
        if "DTensor" in str(error):
            message = "The model uses a weight outside its block, where useHsdp leaves only a shard."
            raise Failure(Reason.PARALLELISM_UNSUPPORTED, message)
        if blame.is_ours(error):
            message = f"{self._adapter.name} failed: {describe(error)}"
            raise Failure(Reason.WARMUP_FAILED, message) from error
        frames = blame.library_frames(error)
        reach = tuple(line for _, line in frames)
        in_model = any(module.startswith("diffusers.models") for module, _ in frames)
        return FailedGuess(describe(error), "".join(traceback.format_exception(error)), reach, in_model)

    def _learn(
        self, form: CallForm, shape: Shape, output: Output, candidates: list[CallForm]
    ) -> WarmUpResult:
        """Starting from a guess that worked, find the sizes, lengths and other tasks that work too."""

        def attempt(assumed: Geometry, **changes: Any) -> Output | None:
            outcome = self._try(form, replace(shape, **changes), assumed)
            return outcome if isinstance(outcome, Output) else None

        sized_by_upload = form.takes_size and "width" not in self._declared
        if sized_by_upload and output.video and shape.size not in (None, output.size):
            self._geometry = replace(self._geometry, chooses_size=True)
        elif form.takes_size:
            self._geometry = geometry.learn_sizes(self._geometry, attempt, self._sides, output.size)
        if "num_frames" in form.parameters() and shape.frames:
            step = self._dimensions.frame_step
            self._geometry = geometry.learn_frames(self._geometry, attempt, shape.frames, step, output)
            self._geometry = geometry.learn_min_frames(self._geometry, attempt, shape.frames, step)
        video = output.video or "num_frames" in self._declared
        forms = {form.task: form}
        for other in self._further_forms(form, candidates, video):
            if other.task not in forms and self._can_offer(other, shape, video):
                forms[other.task] = other
        if video:
            forms = {task: self._with_usable_inputs(found, shape) for task, found in forms.items()}
        return self._result(forms, video, output)

    def _can_offer(self, form: CallForm, shape: Shape, video: bool) -> bool:
        """Whether a further task works. One step shows a task pipeline that fails on any request."""
        if video:  # Whether a video model also takes an image depends on its weights, not on its class.
            return isinstance(self._try(form, shape, self._geometry), Output)
        if form.pipeline is self._pipeline:
            return True
        if not (error := self._error_of(form, replace(shape, steps=1))):
            return True
        # The trial's size or its single step may be the cause, unless others give the very same error.
        if (
            self._error_of(form, replace(shape, size=Size(self._sides[-1], self._sides[-1]), steps=2))
            != error
        ):
            return True
        log.warning(
            "The task %s is not offered: %s failed with %s", form.task, type(form.pipeline).__name__, error
        )
        return False

    def _error_of(self, form: CallForm, shape: Shape) -> str | None:
        """Why a call fails. A lack of memory does not count, since a smaller request may fit."""
        try:
            self._call(form, self._geometry, trial_arguments(form, self._dimensions, self._params, shape))
        except Exception as error:
            if isinstance(error, Failure):
                raise
            self._check_device(error)
            return None if is_out_of_memory(error) else describe(error)
        return None

    def _with_usable_inputs(self, form: CallForm, shape: Shape) -> CallForm:
        """Leave out the optional inputs that these weights cannot use, such as last_image on most Wan models.

        A pipeline with a `mode` keeps them, since another mode may use them.
        """
        usable = []
        for arg in form.optional:
            if self._may_use(form, arg, shape):
                usable.append(arg)
            elif "mode" in self._declared:
                usable.append(replace(arg, needs_mode=True))
        return replace(form, optional=tuple(usable))

    def _may_use(self, form: CallForm, arg: Input, shape: Shape) -> bool:
        """False if the input breaks the model, or changes nothing."""
        if arg.media.aligned and "strength" in self._declared:  # At a trial's full strength it has no effect.
            return True
        given = self._try(replace(form, inputs=(*form.inputs, arg)), shape, self._geometry)
        if isinstance(given, FailedGuess):  # Or it needs another input beside it, or a longer video.
            return not (given.in_model and arg.media.kind == "image")
        absent = self._try(form, shape, self._geometry)
        same = isinstance(absent, Output) and np.array_equal(given.pixels, absent.pixels)
        return given.withheld or not same

    def _from_declarations(self, candidates: list[CallForm]) -> WarmUpResult:
        """The result to use when no guess has worked."""
        furthest = max(self._failed_guesses(), key=lambda guess: guess.reach)
        log.warning("No warm-up worked. The guess that got furthest failed with %s", furthest.trace)
        video = self._adapter.makes == "video" or "num_frames" in self._declared
        first = candidates[0]
        forms = {first.task: first}
        for other in self._further_forms(first, candidates, video):
            forms.setdefault(other.task, other)
        return replace(self._result(forms, video, None), error=furthest.error)

    def _result(self, forms: dict[Task, CallForm], video: bool, made: Output | None) -> WarmUpResult:
        found = introspection.after_warm_up(
            self._adapter, self._dimensions, forms, self._geometry, video, made
        )
        return WarmUpResult(forms, self._geometry, found)

    def _further_forms(self, first: CallForm, candidates: list[CallForm], video: bool) -> Iterator[CallForm]:
        """The call forms for other tasks than the first's: the pipeline's own, then task pipelines'."""
        yield from (form for form in candidates if form.workflow or set(form.inputs) > set(first.inputs))
        if video:  # Some start from either an image or a video.
            yield from (form for form in candidates if form.inputs and form.task == "generate")
        if not first.inputs:
            yield from self._adapter.task_pipeline_forms(self._pipeline, video)


def _without_pixels(value: Any) -> Any:
    """Arguments with each image replaced by its size, so that equal guesses look equal."""
    if isinstance(value, dict):
        return {name: _without_pixels(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_pixels(item) for item in value]
    return getattr(value, "size", value)
