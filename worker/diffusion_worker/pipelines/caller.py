"""Turns a request into a call of a pipeline, and the call's output into checked pixels.

A request goes through `prepare`, `call` and `finish`. The rank decides when `call` runs, and may repeat it.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from diffusion_api.spec import Serving
from diffusion_worker.compat import pipeline_repairs
from diffusion_worker.media.values import RequestSize, Size, VideoWithSound
from diffusion_worker.pipelines import batches, blame, outputs, request_settings, trials
from diffusion_worker.pipelines.adapter import CallObserver, PipelineAdapter
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.geometry import Geometry
from diffusion_worker.pipelines.isolation import RequestIsolation
from diffusion_worker.pipelines.mask_crop import MaskCrop
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.pipelines.progress import Progress
from diffusion_worker.pipelines.prompts import token_checks
from diffusion_worker.pipelines.prompts.prompt_cache import Embeddings, PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import PromptTruncation
from diffusion_worker.pipelines.trials import Shape
from diffusion_worker.pipelines.warmup import WarmUp, WarmUpResult
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.capabilities import Task
from diffusion_worker.requests.defaults import asks_for_guidance
from diffusion_worker.requests.params import LoraChoice, RequestParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    """One call of a pipeline."""

    params: RequestParams
    form: CallForm
    geometry: Geometry
    exact: bool = False  # It is refused as soon as the pipeline overrides its size or length.
    crop: MaskCrop | None = None  # If set, `params` hold only the part of the image that is repainted.

    @property
    def has_further_files(self) -> bool:
        """Whether it has more files than a trial, which has one for each required input."""
        given, form = self.params.arguments, self.form
        several = (arg for arg in form.inputs if arg.media.several and arg.key in given)
        return any(arg.key in given for arg in form.optional) or any(
            len(arg.items(given[arg.key])) > 1 or arg.media.kind == "reference" for arg in several
        )

    @property
    def may_guide(self) -> bool:
        defaults = {name: parameter.default for name, parameter in self.form.declared.items()}
        return asks_for_guidance({**defaults, **self.params.arguments})


class PipelineCaller:
    """One lane's pipeline, of any kind. `warm_up` or `warm_up_like` must come before any request."""

    def __init__(
        self,
        adapter: PipelineAdapter,
        pipeline: Any,
        dits: Sequence[Any],
        device: torch.device,
        max_prompt_tokens: int,
        undo: ExitStack,
    ) -> None:
        self.adapter, self.pipeline, self.dits = adapter, pipeline, dits
        self.progress = Progress()
        self.prompts: PromptCache | None = None
        self._device, self._max_prompt_tokens, self._undo = device, max_prompt_tokens, undo
        self._dimensions = adapter.dimensions(pipeline, dits)
        self._isolation, self._truncation = RequestIsolation(), PromptTruncation()
        self._needs_device_generator: set[Any] = set()
        self._learnt: WarmUpResult | None = None  # None until the warm-up has ended.
        self.proven: RequestParams | None = None  # The first request of the warm-up that worked.

    def cache_prompts(self, embeddings: Embeddings) -> None:
        """Keep the embeddings of prompts there. Call this before the warm-up."""
        self.prompts = PromptCache(embeddings, self._truncation.cuts)

    # The warm-up

    def warm_up(
        self,
        serving: Serving,
        loras: tuple[LoraChoice, ...],
        small_first: bool,
        run: Callable[[Call], Output],
        check_device: Callable[[Exception], None],
    ) -> WarmUpResult:
        """Search for the calls that work. `run` is the rank's way to `call`. See `WarmUp` for the rest."""

        def guess(form: CallForm, geometry: Geometry, arguments: Mapping[str, Any]) -> Output:
            params = RequestParams(form.task, arguments, 0, loras)
            output = run(Call(params, form, geometry))
            self.proven = self.proven or params
            return output

        result = WarmUp(self.adapter, self._dimensions, serving, guess, check_device).run(small_first)
        self._adopt(result)
        return result

    def warm_up_like(self, first: "PipelineCaller") -> RequestParams | None:
        """Take over what another copy's warm-up has learnt. Returns a request that worked there, if any."""
        forms, video = first._warm.forms, first._warm.capabilities.video
        pipelines = {task: self.pipeline for task, form in forms.items() if form.pipeline is first.pipeline}
        if len(pipelines) < len(forms):
            for form in self.adapter.task_pipeline_forms(self.pipeline, video):
                pipelines.setdefault(form.task, form.pipeline)
        own = {task: replace(form, pipeline=pipelines[task]) for task, form in forms.items()}
        self._adopt(replace(first._warm, forms=own))
        return first.proven

    def _adopt(self, learnt: WarmUpResult) -> None:
        self._learnt = learnt
        self._truncation.watch(self.pipeline, self._undo)  # Task pipelines share its tokenizers.
        for pipeline in {form.pipeline for form in learnt.forms.values()}:
            self.adapter.prepare_to_serve(pipeline, self._truncation, self.prompts, self._undo)

    @property
    def _warm(self) -> WarmUpResult:
        assert self._learnt, "the pipeline is not warm"
        return self._learnt

    def usual_arguments(
        self, task: Task, serving: Serving, shape: Shape, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The arguments of an everyday request with this shape."""
        params = {"prompt": "a photograph of a cat", **serving.warmup.params, **given}
        shape = replace(shape, steps=params.get("num_inference_steps", shape.steps))
        return trials.trial_arguments(self._warm.forms[task], self._dimensions, params, shape)

    def demanding_arguments(
        self, task: Task, serving: Serving, shape: Shape, images: int, true_cfg: bool
    ) -> dict[str, Any]:
        """The arguments that take the most memory, of all requests with this shape and number of images."""
        form, guided = self._warm.forms[task], not self._warm.capabilities.ignores_guidance
        return trials.demanding_arguments(
            form, self._dimensions, serving.warmup.params, shape, images, guided, true_cfg
        )

    def dits_for(self, task: Task) -> set[int]:
        """The indices of the DiTs that a trial of this task runs, if it has enough steps."""
        unused = [getattr(self.pipeline, name) for name in self._warm.forms[task].unused]
        return {index for index, dit in enumerate(self.dits) if dit not in unused}

    # A request

    def prepare(self, params: RequestParams) -> Call:
        """The call that makes a request's images or video."""
        self._truncation.cuts.clear()
        if crop := MaskCrop.of(params.arguments):
            params = replace(params, arguments=crop.cropped())
        return replace(self.prepare_trial(params), exact=self._warm.geometry.overrides, crop=crop)

    def prepare_trial(self, params: RequestParams) -> Call:
        """The call for arguments whose output is not checked."""
        return Call(params, self._warm.forms[params.task], self._warm.geometry)

    def size_of(self, call: Call, otherwise: RequestSize) -> RequestSize:
        """How much a call asks for. `otherwise` stands in for what only the pipeline knows."""
        arguments, capabilities = call.params.arguments, self._warm.capabilities
        size, frames = Size.of(arguments) or capabilities.default_size, call.form.declared.get("num_frames")
        length = arguments.get("num_frames") or (frames and frames.default) or otherwise.frames
        pixels = math.prod(size) if size else otherwise.pixels
        return RequestSize(pixels, length if capabilities.video else 1, batches.image_count(arguments))

    def batches(self, call: Call, most: int | None) -> Iterator[tuple[Call, torch.Generator]]:
        """The calls that make a request's images, up to `most` at a time, each with its generator."""
        generator = torch.Generator(
            self._device if call.form.pipeline in self._needs_device_generator else "cpu"
        )
        generator.manual_seed(call.params.seed)
        parts = batches.split(call.params, most)
        for number, params in enumerate(parts):
            self.progress.batch = number, len(parts)
            yield replace(call, params=params), generator

    def call(self, call: Call, generator: torch.Generator) -> Output:
        """Run the pipeline once. Whatever it changes in its components is undone afterwards."""
        pipeline, params = call.form.pipeline, call.params
        most_tokens = params.max_prompt_tokens or self._max_prompt_tokens
        if self.prompts:  # A cached prompt does not meet the limit again.
            self.prompts.context = params.loras, params.lora_files, most_tokens
        with (
            self._isolation.around(pipeline, params.seed),
            pipeline_repairs.repaired(pipeline),
            token_checks.around(pipeline, most_tokens),
        ):
            request_settings.apply(pipeline, params.settings)
            observer = CallObserver(self.progress, partial(self._check_shape, call))
            return self.adapter.call(call.form, call.geometry.to_ask(params.arguments), generator, observer)

    def _check_shape(self, call: Call, shape: Mapping[str, int], certain: bool) -> None:
        # The server knows neither the warm-up's sizes, nor one that the pipeline chooses by itself.
        if (longest := self._dimensions.largest_side) and (size := Size.of(shape)) and max(size) > longest:
            reach = f"this model's table of positions reaches only {longest} pixels"
            raise RequestError(400, f"size {size} cannot be made: {reach}. Set a smaller size.", "size")
        # The warm-up learns from outputs of another size.
        binding = call.exact or (certain and self._learnt)
        if binding and (refusal := outputs.shortfall(call.params.promised, shape)):
            raise refusal

    def adjust_for(self, call: Call, error: RuntimeError) -> bool:
        """Change the setting that a call's error asks for. Returns whether there was one to change."""
        pipeline = call.form.pipeline
        if "device type for generator" in str(error) and pipeline not in self._needs_device_generator:
            self._needs_device_generator.add(pipeline)  # A few pipelines cannot use a CPU generator on a GPU.
            return True
        untiled = not getattr(getattr(pipeline, "vae", None), "use_tiling", True)
        if isinstance(error, NotImplementedError) and "tiling" in str(error) and untiled:
            pipeline.vae.enable_tiling()  # A few VAEs work only in tiles.
            return True
        return False

    def warnings(self, call: Call) -> Iterator[str]:
        """What the client should be told of the call that has just run."""
        return self._truncation.warnings(call.params.arguments)

    def finish(self, call: Call, output: Output) -> NDArray[np.uint8] | VideoWithSound:
        """Check a call's output against its request, and convert it. Raises RequestError if it differs."""
        params = call.params
        if output.was_overridden(params.promised):
            # The next such request is refused before its first step.
            self._learnt = replace(self._warm, geometry=replace(call.geometry, overrides=True))
        if refusal := self._blame_for_nan(output, params):
            raise refusal
        whole = call.form.extends_a_video(params.arguments)
        pixels = outputs.to_uint8(outputs.checked(output, params.promised, whole))
        if call.crop:
            return call.crop.pasted(pixels)
        if output.sound is not None:
            return outputs.with_sound(pixels, output.sound, self._dimensions.sample_rate)
        track = params.soundtrack
        return outputs.with_sound(pixels, track.samples, track.rate) if track else pixels

    def _blame_for_nan(self, output: Output, params: RequestParams) -> RequestError | None:
        """Arguments can give NaN, as a template that crops the whole prompt does. So can float16, unasked."""
        refusal = blame.on_unusual_arguments(params, "The model's output is not finite.")
        dtypes = (getattr(part, "dtype", None) for part in self.pipeline.components.values())
        if not refusal or output.is_finite or torch.float16 in dtypes:
            return None
        log.error("A request's output is not finite, which is blamed on its %s", refusal.param)
        return refusal
