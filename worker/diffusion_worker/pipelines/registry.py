"""Chooses the adapter for a saved pipeline."""

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model
from diffusion_worker.pipelines.adapter import PipelineAdapter
from diffusion_worker.pipelines.modular.adapter import ModularAdapter
from diffusion_worker.pipelines.standard.adapter import StandardAdapter
from diffusion_worker.sources.pipeline_layout import PipelineLayout


def adapter_for(layout: PipelineLayout, model: Model) -> PipelineAdapter:
    """Raises a Failure if no adapter takes the pipeline."""
    if layout.is_modular:
        return ModularAdapter(layout, model)
    if model.workflows:
        message = (
            "model.workflows is for modular pipelines, and this is a standard one. Remove it, or set "
            "model.pipelineClass to a modular class."
        )
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
    return StandardAdapter(layout.root, layout.index, model.pipeline_class, model.disable_safety_checker)
