"""Plans a model with LoRAs, as the preflight does."""

from diffusion_worker.config import WorkerConfig
from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
from diffusion_worker.planner import limits
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders
from tests.worker.harness import BOTH, spec_for


def plan_of(folder, loras, **fields):
    spec = spec_for(folder, model={"loras": loras}, **{"offload": BOTH} | fields)
    files = fetcher.fetch(spec.model, Folders(folder, folder), lambda _: None)
    return limits.plans_without_device(inspect_pipeline(files, spec.model), WorkerConfig.resolve(spec), None)[
        0
    ]
