"""Opens the host store, and says what identifies each component's entry in it."""

from importlib.metadata import version

from diffusion_api.fields import quantity
from diffusion_api.spec import Model
from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.weights.component import Component
from diffusion_worker.weights.host.store import HostStore, content_hash, fingerprint


def open_store(
    config: WorkerConfig, info: PipelineInfo, files: ModelFiles, parallel_state: ParallelState
) -> HostStore | None:
    """The spec's host store. The identities are part of its entries' keys, so their form must not change."""
    if not config.host_store or not files.claims:
        return None
    # The versions count because a library may change how it renames or converts weights.
    common = [[], version("diffusers"), version("transformers")]
    quantiser = [config.quantization, version("torchao")] if config.quantization != "none" else None
    identities = {
        c.name: [
            *_origin(c, files, config.model),
            str(c.dtype),
            common,
            [parallel_state.tensor_rank, parallel_state.layout.tensor, quantiser]
            if c.role == "dit"
            else None,
        ]
        for c in info.components
    }
    max_size = None if config.host_store.max_size is None else int(quantity(config.host_store.max_size))
    volume = files.claims / config.host_store.claim_name
    required = config.store_policy == "Required"
    return HostStore(volume, identities, max_size, required, reuses_plain=config.compression != "lossless")


def _origin(component: Component, files: ModelFiles, model: Model) -> list[object]:
    """What identifies a component's files: the revision of their own source, and their fingerprints."""
    own = files.components.get(component.name)
    if not (location := own or files.checkpoint):
        if linked := files.linked.get(component.name):
            return [[linked.revision, repr(linked.link)], fingerprint(component.files, immutable=True)]
        return [files.revision, fingerprint(component.files, immutable=bool(files.revision))]
    named = model.components[component.name] if own else model
    return [
        # A revision holds many files, and a checkpoint many components.
        [location.revision, named.uri, named.weight_name, component.name],
        fingerprint(component.checkpoint.paths, immutable=bool(location.revision)),
        # The config may come from another source, which each pod downloads for itself.
        [content_hash(saved.folder / "config.json") for saved in component.saved],
    ]
