"""Builds the volumes that hold a worker's files, and its mounts of them."""

from typing import NamedTuple

from diffusion_api import names, uri
from diffusion_api.spec import Spec
from diffusion_kube.objects import Object

CACHE_DIR = "/mnt/cache"
CACHE_VOLUME = "cache"


class WorkerVolumes(NamedTuple):
    """The pod's volumes and the worker container's mounts of them."""

    volumes: list[Object]
    mounts: list[Object]


def storage(spec: Spec, has_links: bool = False) -> WorkerVolumes:
    """The volumes for every URI of the model, the download cache, the host store and the job store.

    A PVC becomes one volume however often it is named, because the kubelet hangs on two volumes of one PVC.
    A model that `has_links` downloads from the repositories that its index names, wherever it lies itself.
    """
    volumes: dict[str, Object] = {"tmp": {"emptyDir": {}}}
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}]
    cache_claim = None
    # A live change may add the first LoRA that is downloaded. A PVC is not mounted just for that.
    if spec.downloads or has_links or spec.caches_its_start or not spec.model.cache_claim_name:
        cache_claim = spec.model.cache_claim_name
        volumes[CACHE_VOLUME] = (
            {"persistentVolumeClaim": {"claimName": cache_claim}} if cache_claim else {"emptyDir": {}}
        )
        mounts.append({"name": CACHE_VOLUME, "mountPath": CACHE_DIR})
    jobs_uri = spec.serving.job_store.uri
    written = [
        spec.host_store.claim_name if spec.host_store else None,
        uri.parse(jobs_uri).claim_to_mount if jobs_uri else None,
    ]
    # Mount the whole PVC and not a subPath, because a Hub snapshot consists of symlinks to a sibling folder.
    for index, claim in enumerate(filter(None, dict.fromkeys([*spec.claims, *written]))):
        volume = CACHE_VOLUME if claim == cache_claim else f"claim-{index}"
        access = {} if claim in written else {"readOnly": True}
        volumes.setdefault(volume, {"persistentVolumeClaim": {"claimName": claim} | access})
        mounts.append({"name": volume, "mountPath": f"{names.CLAIMS_DIR}/{claim}"} | access)
    if shared := spec.parallel.shared_bytes:  # NCCL needs more /dev/shm than the default 64 MB.
        volumes["shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{shared >> 20}Mi"}}
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    return WorkerVolumes([{"name": name} | source for name, source in volumes.items()], mounts)
