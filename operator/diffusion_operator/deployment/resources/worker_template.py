"""Builds the workers' pod template.

A Deployment keeps its template while the hash of its `TemplateInputs` stays the same. So this module's output
may change from one release to the next, and an upgrade of the operator still restarts nobody.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from diffusion_api import config, names, pins
from diffusion_api.live_config import ModelEntry
from diffusion_api.pool import PoolPodSpec
from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import Record
from diffusion_api.report import PodNeeds
from diffusion_api.spec import SecretKeyRef, Spec
from diffusion_kube.objects import Kind, Object, digest
from diffusion_kube.pods import WORKER_CONTAINER
from diffusion_kube.resource import POOL, RESOURCE, job_server_name, worker_selector
from diffusion_operator.deployment.resources import live_volume, metadata, pod
from diffusion_operator.deployment.resources.merge import merge
from diffusion_operator.deployment.resources.revision import ResolvedRevision
from diffusion_operator.deployment.resources.sizing import Sizing
from diffusion_operator.deployment.resources.worker_volumes import CACHE_DIR, storage

_POD_SECURITY = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
_API_KEY_VOLUME = "diffusion-api-key"
_API_KEY_DIR = "/mnt/diffusion-api-key"
_TOKEN_VOLUME = "diffusion-job-token"
_TOKEN_DIR = "/mnt/diffusion-job-token"
_NAMESPACE_VARIABLE = {
    "name": names.NAMESPACE_VARIABLE,
    "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}},
}
_GPU_VENDORS = ("nvidia.com", "amd.com")
_STARTUP_PERIOD = 2
_EXIT_SECONDS = 15


class TemplateSettings(Record):
    """What the chart's values contribute to a pod template. A change waits for the next rollout."""

    defaults: Object = Field({})  # A pod template that is merged in under each resource's own.
    set_fs_group: bool = True  # OpenShift assigns its own fsGroup, and refuses ours.


@dataclass(frozen=True)
class TemplateInputs:
    """What one resource contributes to its pod template. A change starts a rollout, unless it is live."""

    name: str
    spec: Spec
    revision: ResolvedRevision

    @property
    def kind(self) -> Kind:
        return POOL if isinstance(self.spec, PoolPodSpec) else RESOURCE

    @property
    def entry(self) -> ModelEntry:
        return ModelEntry.of(self.name, self.spec, self.revision.commit, self.revision.pins)

    @property
    def hash(self) -> str:
        """Deployments store it, so no release may change it. It leaves out the fields at their defaults."""
        spec, revision = self.spec, self.revision
        around_the_config: dict[str, Any] = {
            "image_pull_secrets": True,
            "pod_template": True,
            "resources": {"requests", "limits"},
            "rollout": {"drain_seconds", "startup_timeout_seconds"},
        }
        fields = spec.model_dump(mode="json", include=around_the_config, exclude_defaults=True)
        if isinstance(spec, PoolPodSpec):  # A lone resource has these in its config.
            fields |= spec.of_pool.model_dump(mode="json", include={"claim_names", "token_secret_ref"})
        return digest(
            [
                config.encode(self.name, spec),
                {name: value for name, value in fields.items() if value},
                [revision.image, revision.commit, revision.pins],
                revision.needs and revision.needs.model_dump(exclude_defaults=True),
            ]
        )


def build(inputs: TemplateInputs, settings: TemplateSettings) -> Object:
    """The operator's own template, with the chart's and then the user's podTemplate merged in."""
    name, spec, needs = inputs.name, inputs.spec, inputs.revision.needs
    ours = merge(merge(_base(inputs, settings), _api_key_file(spec)), _job_server_access(inputs))
    file = live_volume.POOL_FILE if inputs.kind is POOL else inputs.hash
    ours = merge(ours, live_volume.mount(name, file, inputs.kind))
    with_defaults = merge(merge(ours, settings.defaults, "worker.podTemplate"), _set_by_the_spec(spec))
    merged = _with_credentials(merge(with_defaults, spec.pod_template), spec)
    _check_protected_fields(ours, merged)
    merged = _sized(merged, needs) if needs else merged
    return dict(merge(merged, {"metadata": {"annotations": {metadata.TEMPLATE_HASH: digest(merged)}}}))


def check_defaults(settings: TemplateSettings) -> None:
    """Raises a Failure if the chart's default pod template could not be merged into any worker's."""
    spec = Spec.model_validate({"model": {"uri": "pvc://example"}})
    build(TemplateInputs("example", spec, ResolvedRevision("example")), settings)


def shared_arguments(revision: ResolvedRevision) -> list[str]:
    """The arguments that a worker and a preflight Job both get."""
    commits = {"commit": revision.commit, "pins": pins.encode(revision.pins)}
    paths = [f"--cache-dir={CACHE_DIR}", f"--termination-log={names.TERMINATION_LOG}"]
    return paths + [f"--{flag}={value}" for flag, value in commits.items() if value]


def _base(inputs: TemplateInputs, settings: TemplateSettings) -> Object:
    spec, selector = inputs.spec, worker_selector(inputs.name, inputs.kind)
    volumes, mounts = storage(spec, bool(pins.of_links(inputs.revision.pins)))
    has_pvc = any("persistentVolumeClaim" in volume for volume in volumes)
    return {
        "metadata": {
            "labels": metadata.labels(inputs.name, inputs.kind) | selector,
            "annotations": pod.safe_to_evict(volumes),
        },
        "spec": {
            "containers": [_container(inputs, mounts)],
            "volumes": volumes,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": deepcopy(_POD_SECURITY)
            | (pod.FS_GROUP if has_pvc and settings.set_fs_group else {}),
            "terminationGracePeriodSeconds": (
                spec.rollout.drain_seconds + spec.serving.request_timeout_seconds + _EXIT_SECONDS
            ),
            "tolerations": _tolerations(spec.accelerator.resource),
            "topologySpreadConstraints": [
                {
                    "maxSkew": 1,
                    "topologyKey": "kubernetes.io/hostname",
                    "whenUnsatisfiable": "ScheduleAnyway",
                    "labelSelector": {"matchLabels": selector},
                }
            ],
            "imagePullSecrets": [{"name": secret.name} for secret in spec.image_pull_secrets],
        },
    }


def _container(inputs: TemplateInputs, mounts: list[Object]) -> Object:
    spec, rollout = inputs.spec, inputs.spec.rollout
    resources = spec.resources.amounts()
    if device := spec.accelerator.resource:
        resources = {side: amounts | {device: spec.parallel.ranks} for side, amounts in resources.items()}
    return {
        "name": WORKER_CONTAINER,
        "image": inputs.revision.image,
        "args": [
            "serve",
            "--host=::",
            f"--drain-seconds={rollout.drain_seconds}",
            *shared_arguments(inputs.revision),
        ],
        "env": [{"name": config.variable(spec), "value": config.encode(inputs.name, spec)}, *_secrets(spec)],
        "ports": [dict(pod.PORT)],
        "resources": resources,
        "volumeMounts": mounts,
        "startupProbe": pod.probe(
            "/readyz", _STARTUP_PERIOD, math.ceil(rollout.startup_timeout_seconds / _STARTUP_PERIOD)
        ),
        "readinessProbe": pod.probe("/readyz", 5, 3),
        "livenessProbe": pod.probe("/healthz", 10, 6),
        "securityContext": deepcopy(_CONTAINER_SECURITY),
    }


def _tolerations(resource: str | None) -> list[Object]:
    """With MIG or time-slicing the resource has another name, but the nodes keep the vendor's usual taint."""
    vendor = (resource or "").partition("/")[0]
    keys = dict.fromkeys([resource, f"{vendor}/gpu" if vendor in _GPU_VENDORS else None])
    return [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in keys if key]


def _api_key_file(spec: Spec) -> Object:
    """The kubelet keeps a mounted Secret up to date. A missing one is reported through the key's variable."""
    if not (secret := spec.serving.api_key_secret_ref) or _sets_own_api_key(spec):
        return {}
    source = {"secretName": secret.name, "items": [{"key": secret.key, "path": "keys"}]}
    env = [{"name": names.API_KEY_FILE_VARIABLE, "value": f"{_API_KEY_DIR}/keys"}]
    return _mounted_secret(_API_KEY_VOLUME, _API_KEY_DIR, source, env)


def _job_server_access(inputs: TemplateInputs) -> Object:
    """Whether a model makes videos is not known yet, so every worker gets a job server's address."""
    if inputs.spec.serving.job_store.uri:
        return {"spec": {"containers": [{"name": WORKER_CONTAINER, "env": [_NAMESPACE_VARIABLE]}]}}
    server = job_server_name(inputs.name, inputs.kind)
    env: list[Object] = [
        _NAMESPACE_VARIABLE,
        {"name": names.JOB_SERVER_VARIABLE, "value": f"http://{server}.$({names.NAMESPACE_VARIABLE}).svc"},
        {"name": names.JOB_TOKEN_FILE_VARIABLE, "value": f"{_TOKEN_DIR}/{pod.TOKEN_KEY}"},
    ]
    return _mounted_secret(_TOKEN_VOLUME, _TOKEN_DIR, {"secretName": server}, env)


def _mounted_secret(volume: str, folder: str, source: Object, env: list[Object]) -> Object:
    """A patch that mounts an optional Secret in the worker's container, and adds `env` to it."""
    mount = {"name": volume, "mountPath": folder, "readOnly": True}
    worker = {"name": WORKER_CONTAINER, "env": env, "volumeMounts": [mount]}
    return {
        "spec": {"containers": [worker], "volumes": [{"name": volume, "secret": source | {"optional": True}}]}
    }


def _secrets(spec: Spec) -> list[Object]:
    return [
        *_from_secret("HF_TOKEN", spec.model.token_secret_ref),
        *_from_secret(names.API_KEY_VARIABLE, spec.serving.api_key_secret_ref),
    ]


def _from_secret(variable: str, secret: SecretKeyRef | None) -> list[Object]:
    source = secret and {"secretKeyRef": {"name": secret.name, "key": secret.key}}
    return [{"name": variable, "valueFrom": source}] if source else []


def _sets_own_api_key(spec: Spec) -> bool:
    """Whether podTemplate overrides the key's variable. A mounted key would then take its place."""
    theirs = merge({"spec": {"containers": [{"name": WORKER_CONTAINER, "env": []}]}}, spec.pod_template)
    return any(
        variable["name"] == names.API_KEY_VARIABLE for variable in pod.worker_of(theirs["spec"])["env"]
    )


def _set_by_the_spec(spec: Spec) -> Object:
    """What the resource's own fields give the worker's container.

    The chart's defaults must not replace it.
    """
    worker = {
        "name": WORKER_CONTAINER,
        "resources": spec.resources.amounts(),
        "env": _secrets(spec),
    }
    return {"spec": {"containers": [worker]}}


def _with_credentials(merged: Object, spec: Spec) -> Object:
    """Add the bucket's Secret last. A merge would let any other envFrom replace it."""
    if not (secret := spec.model.credentials_secret_ref or spec.serving.job_store.credentials_secret_ref):
        return merged
    others = pod.worker_of(merged["spec"]).get("envFrom") or []
    if not isinstance(others, list):
        raise Failure(Reason.INVALID_POD_TEMPLATE, "The worker's envFrom in podTemplate must be a list.")
    worker = {"name": WORKER_CONTAINER, "envFrom": [*others, {"secretRef": {"name": secret.name}}]}
    return dict(merge(merged, {"spec": {"containers": [worker]}}))


def _check_protected_fields(ours: Object, merged: Object) -> None:
    """Refuse a podTemplate that overrides the operator's labels, or the worker's image or config."""
    for label, value in ours["metadata"]["labels"].items():
        if merged["metadata"]["labels"][label] != value:
            raise Failure(
                Reason.INVALID_POD_TEMPLATE,
                f"podTemplate changes the label {label}, which is the operator's.",
            )
    before, after = pod.worker_of(ours["spec"]), pod.worker_of(merged["spec"])
    kept = {
        "image": after["image"] == before["image"],
        before["env"][0]["name"]: before["env"][0] in after["env"],
        "live config": live_volume.file_of(merged) == live_volume.file_of(ours),
    }
    for field in (field for field, same in kept.items() if not same):
        raise Failure(
            Reason.INVALID_POD_TEMPLATE, f"podTemplate sets the worker's {field}. Use the spec's own fields."
        )


def _sized(template: Object, needs: PodNeeds) -> Object:
    sizing = Sizing.of(needs, pod.worker_of(template["spec"]))
    worker = {"name": WORKER_CONTAINER, "resources": {"requests": sizing.requests}}
    annotations = {metadata.SIZING: sizing.model_dump_json()}
    return dict(merge(template, {"metadata": {"annotations": annotations}, "spec": {"containers": [worker]}}))
