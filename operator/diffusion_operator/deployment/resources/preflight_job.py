"""Builds the preflight Job. It has a worker's image, config and volumes, but no device or sidecar.

Its pod lacks the workers' selector labels, so the Service sends it no requests.
"""

from typing import NamedTuple

from diffusion_api import names, pins, uri
from diffusion_api.config import encode as encode_config
from diffusion_api.fields import quantity
from diffusion_api.pins import Pins
from diffusion_api.report import Finding
from diffusion_api.spec import Spec
from diffusion_kube.objects import JOB, Object, dig, digest
from diffusion_kube.resource import MEMBER_LABEL, kind_of
from diffusion_operator.deployment.resources import live_volume, metadata, pod, worker_template
from diffusion_operator.deployment.resources.revision import ResolvedRevision, config_hash
from diffusion_operator.deployment.resources.sizing import is_sized
from diffusion_operator.deployment.resources.worker_template import TemplateInputs, TemplateSettings
from diffusion_operator.deployment.resources.worker_volumes import CACHE_VOLUME

# Annotations on the Job. The last failure is recorded so that the resource stays Stalled during a retry.
ATTEMPT = f"{names.GROUP}/attempt"
LAST_FAILURE = f"{names.GROUP}/last-failure"
UID_LABEL = "batch.kubernetes.io/controller-uid"  # On a Job's pods.
COMPONENT = {"app.kubernetes.io/component": "preflight"}

_RESOURCES = {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"cpu": "2", "memory": "4Gi"}}
_WORKERS_ONLY = ("topologySpreadConstraints", "readinessGates", "resourceClaims", "schedulingGates")
# A service mesh sidecar would keep the Job from finishing.
_NO_MESH = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
_KEEP_SECONDS = 3600


class InPool(NamedTuple):
    """What a pool's Job needs beside the `member_spec` that it checks."""

    pods: Spec  # The pool's own, which gives the volumes and the Secrets.
    member: str
    is_probe: bool = False  # The change is the pool's, and the member only serves to try it.


class JobConfig(NamedTuple):
    """A resource's spec to check, with the image and the settings that its workers would get."""

    resource: Object
    spec: Spec
    image: str
    settings: TemplateSettings
    pins: Pins = ()  # Those that are known already.
    at_zero: bool = False  # The resource has a Deployment but no worker that would try the change.
    in_pool: InPool | None = None  # Set if the resource is a pool.
    has_links: bool = False  # A worker has found that the model's index names repositories.


def member_of(job_or_pod: Object) -> str | None:
    """The member whose change a pool's Job checks."""
    return dig(job_or_pod, "metadata", "labels", MEMBER_LABEL)  # type: ignore[no-any-return]


def is_preflight(found: Object) -> bool:
    """Whether one of a resource's pods is that of a preflight."""
    labels = found["metadata"]["labels"]
    return COMPONENT.items() <= labels.items() and UID_LABEL in labels


def check_hash(config: JobConfig) -> str:
    """A hash of everything that a preflight's result depends on. When it changes, a new Job runs.

    It includes the pod templates and imagePullSecrets, because a volume, proxy or secret may fix a failure.
    """
    resource, spec, image, settings, *_ = config
    checked = config_hash(resource["metadata"]["name"], spec, image)
    of_pool = [config.in_pool.member, config.in_pool.pods.claims] if config.in_pool else []
    secrets = spec.model_dump()["imagePullSecrets"]
    return digest([checked, spec.pod_template, secrets, settings.plain(), *of_pool])


def job(config: JobConfig, protects: bool, attempt: int, last: Finding | None) -> Object:
    """The Job's manifest. `last` is the previous attempt's failure.

    It only resolves the commit, unless it `protects` a config that works, the resource is at zero replicas,
    the pods must be sized, it is a pool's, or the pipeline is known to be modular.
    """
    resource, spec, image, settings, known, at_zero, in_pool, has_links = config
    revision = ResolvedRevision(image, pins=known)
    is_modular = has_links or spec.model.asks_for_modular
    # While more URIs lack a commit than one Job can report, the check waits for a later Job.
    checks = protects or at_zero or is_sized(spec) or in_pool is not None or is_modular
    full = checks and len(pins.movable(spec.model)) - len(pins.listed(known)) <= pins.PER_REPORT
    name, kind = resource["metadata"]["name"], kind_of(resource)
    inputs = TemplateInputs(name, in_pool.pods if in_pool else spec, ResolvedRevision(image))
    template = live_volume.without_mount(worker_template.build(inputs, settings))
    member = in_pool.member if in_pool and not in_pool.is_probe else None
    labels = metadata.labels(name, kind) | ({MEMBER_LABEL: member} if member else {})
    source, worker = template["spec"], pod.worker_of(template["spec"])
    volumes = source["volumes"] if full and protects else _before_any_worker(source["volumes"], spec, full)
    mounts_cache_claim = bool(spec.model.cache_claim_name) and any(v["name"] == CACHE_VOLUME for v in volumes)
    container = {
        key: value for key, value in worker.items() if not key.endswith(("Probe", "ports", "lifecycle"))
    } | {
        "args": [
            "preflight",
            *worker_template.shared_arguments(revision),
            *_options(worker, full, fetch=protects and mounts_cache_claim),
        ],
        "env": pod.without_gpus(
            _for_member(worker["env"], in_pool.member, spec) if in_pool else worker["env"]
        ),
        "resources": _RESOURCES,
        "volumeMounts": [m for m in worker["volumeMounts"] if any(m["name"] == v["name"] for v in volumes)],
    }
    pod_spec = {key: value for key, value in source.items() if key not in _WORKERS_ONLY} | {
        "containers": [container],
        "initContainers": [
            c for c in source.get("initContainers", ()) if full and c.get("restartPolicy") != "Always"
        ],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "affinity": pod.beside_a_worker(name, kind, source),
    }
    if str(pod_spec.get("runtimeClassName")).startswith("nvidia"):
        # Its handler exists only on GPU nodes. A sandbox such as gVisor stays.
        del pod_spec["runtimeClassName"]
    if not any("persistentVolumeClaim" in volume for volume in volumes):
        pod_spec["securityContext"] = pod.without_our_fs_group(source["securityContext"])
    wanted = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": 2 * spec.rollout.startup_timeout_seconds,
        "ttlSecondsAfterFinished": _KEEP_SECONDS,
        "template": {
            "metadata": {
                "labels": labels | COMPONENT | _NO_MESH,
                "annotations": _annotations(template, pod_spec),
            },
            "spec": pod_spec,
        },
    }
    key = check_hash(config)
    annotations = {metadata.CONFIG_HASH: key, ATTEMPT: str(attempt)} | (
        {LAST_FAILURE: last.model_dump_json()} if last else {}
    )
    annotations |= {metadata.PINS: pins.encode(known)} if known else {}
    unique = digest([resource["metadata"]["uid"], key, attempt])[:8]
    prefix = (member or name)[:44].rstrip("-")
    manifest = metadata.child(JOB, resource, wanted, annotations, f"{prefix}-preflight-{unique}")
    manifest["metadata"]["labels"] = labels
    return manifest


def _for_member(env: list[Object], name: str, spec: Spec) -> list[Object]:
    """A pool's variables, with one member's config in place of the pool's."""
    own = {"name": names.CONFIG_VARIABLE, "value": encode_config(name, spec)}
    return [own if each["name"] == names.POOL_CONFIG_VARIABLE else each for each in env]


def _before_any_worker(volumes: list[Object], spec: Spec, reads_model: bool) -> list[Object]:
    """The volumes, less the PVCs that may be unbound. Those would be bound to a node that may have no GPU.

    A PVC that holds the model has been filled, and so is bound already.
    """
    if not reads_model:
        return [volume for volume in volumes if "persistentVolumeClaim" not in volume]
    written = [spec.model.cache_claim_name, spec.host_store and spec.host_store.claim_name]
    written += [uri.parse(text).claim_to_mount for text in filter(None, [spec.serving.job_store.uri])]
    empty = set(filter(None, written)) - {uri.parse(text).claim_to_mount for text in spec.model.uris}
    return [
        {"name": v["name"], "emptyDir": {}} if dig(v, "persistentVolumeClaim", "claimName") in empty else v
        for v in volumes
    ]


def _annotations(template: Object, pod_spec: Object) -> Object:
    """The workers' own, since some volumes mount only with one, as GKE's Cloud WorkerVolumes FUSE does."""
    containers = [container["name"] for container in (*pod_spec["containers"], *pod_spec["initContainers"])]
    return pod.annotations_for(template, containers) | _NO_MESH


def _options(worker: Object, full: bool, fetch: bool) -> list[str]:
    if not full:
        return ["--resolve-only"]
    limit = dig(worker, "resources", "limits", "memory")  # A pod template may have set it.
    try:
        memory = [f"--memory-limit={int(quantity(limit))}"]
    except ValueError:  # There is no limit, or it is in a form that only Kubernetes reads.
        memory = []
    return memory + (["--fetch"] if fetch else [])
