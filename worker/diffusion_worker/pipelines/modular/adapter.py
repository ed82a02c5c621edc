"""Implements `PipelineAdapter` for a subclass of `ModularPipeline`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Cache, Model
from diffusion_worker.pipelines import annotations
from diffusion_worker.pipelines.adapter import CallObserver, ExpectedComponent, PipelineAdapter
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.modular import (
    building,
    calling,
    forms,
    guiders,
    inputs,
    parameters,
    prompt_encoding,
    upsampling,
)
from diffusion_worker.pipelines.modular.arguments import translate
from diffusion_worker.pipelines.modular.safety import SafetyChecker
from diffusion_worker.pipelines.modular.workflows import offer
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import PromptTruncation
from diffusion_worker.requests.capabilities import Parameter
from diffusion_worker.sources.pipeline_index import names_class
from diffusion_worker.sources.pipeline_layout import PipelineLayout


class ModularAdapter(PipelineAdapter):
    """The workflows that the spec offers of a pipeline. Only `build` reads any file."""

    def __init__(self, layout: PipelineLayout, model: Model) -> None:
        named = (name for name, entry in layout.index.items() if names_class(entry))
        self._offer = offer(layout.index, model.pipeline_class, model.workflows, {*named, *layout.replaced})
        self._safety = SafetyChecker(self._offer, model.disable_safety_checker)
        self._layout, self.name, self.index = layout, self._offer.pipeline_class.__name__, layout.index

    @property
    def components(self) -> Mapping[str, ExpectedComponent]:
        return self._offer.components

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return parameters.of_workflows(
            self._offer, self._offer.workflows, guiders.of_blocks(self._offer.blocks)
        )

    @property
    def makes(self) -> Literal["images", "video"]:
        return self._offer.makes

    def check_servable(self) -> None:
        """There is no offer for a pipeline that cannot be served."""

    def check_warm_up_params(self, params: Mapping[str, Any]) -> None:
        kind, workflows = self._offer.pipeline_class, self._offer.workflows
        media = [each for workflow in workflows for each in inputs.media_inputs(kind, workflow.declared)]
        annotations.check_warm_up_params(self.name, [*self.parameters, "generator"], media, params)

    def prompt_cache_fallbacks(self, cache: Cache) -> Iterator[Failure]:
        if cache.prompt_embeddings and not any(prompt_encoding.encoding_steps(self._offer.blocks)):
            message = f"cache.promptEmbeddings: no block of {self.name} only encodes the prompt."
            yield Failure(Reason.CACHE_UNSUPPORTED, message)

    def build(self, models: Mapping[str, nn.Module], sampling: Sampling) -> Any:
        pipeline = building.build(self._offer, self._layout, models)
        self._safety.switch_off_if_asked(pipeline)
        calling.count_steps(pipeline)
        upsampling.control(pipeline)
        return pipeline

    def call_forms(self, pipeline: Any) -> list[CallForm]:
        return forms.forms_of(self._offer, pipeline)

    def never_guides(self, pipeline: Any, dits: Sequence[Any]) -> bool:
        """Without a guider or a negative prompt, the scale only feeds the DiT's embedding, if it has one."""
        only_embedded = self._offer.inputs.names & {"guidance_scale", "negative_prompt"} == {"guidance_scale"}
        return only_embedded and not any(dit.config.get("guidance_embeds", True) for dit in dits)

    def prepare_to_serve(
        self, pipeline: Any, truncation: PromptTruncation, prompts: PromptCache | None, undo: ExitStack
    ) -> None:
        prompt_encoding.wrap_encoding(pipeline, truncation.cuts, prompts, undo)

    def call(
        self, form: CallForm, arguments: Mapping[str, Any], generator: torch.Generator, observer: CallObserver
    ) -> Output:
        self._safety.give_to(form.pipeline)
        own = translate(self._offer, form, arguments)
        return calling.call(self._offer, form.pipeline, own, generator, observer)
