"""Chooses the adapter for a saved pipeline."""

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model
from diffusion_worker.pipelines.adapter import PipelineAdapter
from diffusion_worker.pipelines.standard.adapter import StandardAdapter
from diffusion_worker.sources.pipeline_layout import PipelineLayout


def adapter_for(layout: PipelineLayout, model: Model) -> PipelineAdapter:
    """Raises a Failure if no adapter takes the pipeline."""
    if layout.is_modular:
        raise Failure(Reason.PIPELINE_UNSUPPORTED, "No adapter takes a modular pipeline.")
    return StandardAdapter(layout.root, layout.index, model.pipeline_class)
