"""What a worker's pod needs from its node. The operator requests this where the user has set nothing."""

from collections.abc import Sequence

from diffusion_api import uri
from diffusion_api.report import PodNeeds
from diffusion_api.spec import Model
from diffusion_worker.planner.host_estimate import HostEstimate
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.sources.model_files import ModelFiles

SCRATCH_BYTES = 2**30  # For logs, uploads and compiled graphs.


def pod_needs(plans: Sequence[MemoryPlan], files: ModelFiles) -> PodNeeds:
    """Enough for any of these plans, since the pod's device is not known before it is scheduled."""
    config = plans[0].config
    download = download_bytes(config.model, files)
    return PodNeeds(
        memory_bytes=max(HostEstimate.of(plan).request_bytes for plan in plans),
        unpinned_memory_bytes=max(HostEstimate.of(plan, may_pin=False).request_bytes for plan in plans),
        shared_memory_bytes=config.parallel.shared_bytes,
        disk_bytes=download + SCRATCH_BYTES,
        download_bytes=download,
    )


def download_bytes(model: Model, files: ModelFiles) -> int:
    """The size of those parts of the model that a worker downloads to the node's disk."""
    if model.cache_claim_name:
        return 0
    lora_uris = {lora.name: lora.uri for lora in model.loras}
    parts = [
        (model.config_uri or model.uri, files.root),
        *([(model.uri, files.checkpoint.path)] if files.checkpoint else []),
        *((model.components[name].uri, found.path) for name, found in files.components.items()),
        *((found.link and found.link.uri, found.path) for found in files.linked.values()),
        *((lora_uris[lora.name], lora.path) for lora in files.loras),
    ]
    places = [path for text, path in parts if text and uri.parse(text).is_downloaded]
    downloaded = {path for place in places for path in (place, *place.rglob("*")) if path.is_file()}
    return sum(path.stat().st_size for path in downloaded)
