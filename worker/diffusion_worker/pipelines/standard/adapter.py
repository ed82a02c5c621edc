"""Implements `PipelineAdapter` for a subclass of `DiffusionPipeline`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import diffusers
import torch
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Cache
from diffusion_api.validation import suggest
from diffusion_worker.pipelines import safety_setting
from diffusion_worker.pipelines.adapter import CallObserver, ExpectedComponent, PipelineAdapter
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.facts.pipeline_classes import UNGUIDED_IF_DISTILLED
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.outputs import VIDEO_FIELDS, Output
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import PromptTruncation
from diffusion_worker.pipelines.standard import calling, forms, prompt_encoding, signature
from diffusion_worker.requests.capabilities import Parameter
from diffusion_worker.weights import libraries
from diffusion_worker.weights.single_file.inspection import SAFETY_CHECKER


class StandardAdapter(PipelineAdapter):
    """The pipeline in `root`, as the class that `class_name` names, or else as the one in its index.

    `unchecked` is model.disableSafetyChecker.
    """

    def __init__(
        self, root: Path, index: Mapping[str, Any], class_name: str | None = None, unchecked: bool = False
    ) -> None:
        self._root, self._class = root, _pipeline_class(index, class_name)
        self.name, self.index = self._class.__name__, index
        defaults = {name: each.default for name, each in inspect.signature(self._class).parameters.items()}
        self._checks_safety = safety_setting.resolve(self.name, defaults, index, unchecked)

    @cached_property
    def components(self) -> Mapping[str, ExpectedComponent]:
        return signature.components(self._class)

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return signature.parameters(self._class)

    @property
    def makes(self) -> Literal["images", "video"] | None:
        field = signature.output_field(self._class)
        return "video" if field in VIDEO_FIELDS else "images" if field == "images" else None

    def check_servable(self) -> None:
        signature.check_servable(self._class)

    def check_warm_up_params(self, params: Mapping[str, Any]) -> None:
        signature.check_warm_up_params(self._class, params)

    def prompt_cache_fallbacks(self, cache: Cache) -> Iterator[Failure]:
        if cache.prompt_embeddings and not hasattr(self._class, "encode_prompt"):
            message = f"cache.promptEmbeddings: {self.name} has no encode_prompt."
            yield Failure(Reason.CACHE_UNSUPPORTED, message)

    def build(self, models: Mapping[str, nn.Module], sampling: Sampling) -> Any:
        options: dict[str, Any] = dict.fromkeys({SAFETY_CHECKER} & self.components.keys() - set(models))
        if self._checks_safety is False:
            safety_setting.warn_of_no_checker(self.name)
            options[safety_setting.NAME] = False
        # CosXL Edit was trained on the scaled latents of its input image, unlike the class's other models.
        if sampling.is_cosxl and "is_cosxl_edit" in inspect.signature(self._class).parameters:
            options["is_cosxl_edit"] = True
        # `DiffusionPipeline.from_pretrained` drops some of the models that it is given and loads its own, so
        # call the pipeline's own class.
        return self._class.from_pretrained(str(self._root), local_files_only=True, **models, **options)

    def call_forms(self, pipeline: Any) -> list[CallForm]:
        return forms.forms_of(pipeline)

    def never_guides(self, pipeline: Any, dits: Sequence[Any]) -> bool:
        return bool(UNGUIDED_IF_DISTILLED.fullmatch(self.name) and pipeline.config.get("is_distilled"))

    def task_pipeline_forms(self, pipeline: Any, video: bool) -> Iterator[CallForm]:
        return forms.task_pipeline_forms(pipeline, video)

    def prepare_to_serve(
        self, pipeline: Any, truncation: PromptTruncation, prompts: PromptCache | None, undo: ExitStack
    ) -> None:
        calling.refuse_bad_inputs(pipeline, undo)
        prompt_encoding.wrap_encoding(pipeline, truncation.cuts, prompts, undo)

    def call(
        self, form: CallForm, arguments: Mapping[str, Any], generator: torch.Generator, observer: CallObserver
    ) -> Output:
        return calling.call(form.pipeline, forms.translate(form, arguments), generator, observer)


def _pipeline_class(index: Mapping[str, Any], asked: str | None) -> Any:
    name = asked or index.get("_class_name")
    found = libraries.stock_class("diffusers", name) if isinstance(name, str) else None
    if not found or not issubclass(found, diffusers.DiffusionPipeline):
        advice = (
            f" {suggest(asked, [n for n in dir(diffusers) if n.endswith('Pipeline')])}"
            if asked
            else (" If the model has a modular_model_index.json too, set model.pipelineClass to its class.")
        )
        message = f"{name!r} is no pipeline class of diffusers {diffusers.__version__}.{advice}"
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
    return found
