"""Builds the Deployment of a resource's key checker.

The gateway reads no Secret. It asks a worker whether a client's key is good, and a model that sleeps has no
worker. The key checker answers in its place: it is a small pod that mounts the same Secret and needs no GPU.
"""

from diffusion_api import names
from diffusion_api.spec import Spec
from diffusion_operator.deployment.resources import metadata, pod
from diffusion_operator.deployment.resources.pod import TemplateSettings
from diffusion_operator.kube.objects import DEPLOYMENT, Object, dig, digest

_KEYS_DIR = "/mnt/keys"
_FROM_THE_WORKERS = ("imagePullSecrets", "serviceAccountName", "tolerations")


def name_for(name: str) -> str:
    return f"{name[:46].rstrip('-')}-keys-{digest(name)[:8]}"


def is_key_checker(found: Object) -> bool:
    """Whether one of a resource's pods is its key checker."""
    return bool(dig(found, "metadata", "labels", "app.kubernetes.io/name") == names.KEY_CHECKER)


def deployment(resource: Object, spec: Spec, image: str, settings: TemplateSettings) -> Object:
    name, secret = resource["metadata"]["name"], spec.serving.api_key_secret_ref
    assert secret
    workers = pod.template(name, spec, image, None, settings)["spec"]
    selector = {"app.kubernetes.io/name": names.KEY_CHECKER, metadata.RESOURCE_LABEL: name}
    container = {
        "name": "key-checker",
        "image": image,
        "command": ["python", "-m", "diffusion_operator.gateway.key_checker"],
        "env": [{"name": names.API_KEY_FILE_VARIABLE, "value": f"{_KEYS_DIR}/keys"}],
        "ports": [{"name": "http", "containerPort": names.WORKER_PORT, "protocol": "TCP"}],
        "readinessProbe": {"tcpSocket": {"port": "http"}, "periodSeconds": 5},
        "resources": {
            "requests": {"cpu": "5m", "memory": "48Mi"},
            "limits": {"cpu": "500m", "memory": "128Mi"},
        },
        "volumeMounts": [{"name": "keys", "mountPath": _KEYS_DIR, "readOnly": True}],
        "securityContext": pod.CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    keys = {"secretName": secret.name, "items": [{"key": secret.key, "path": "keys"}]}
    pod_spec = {
        "containers": [container],
        "volumes": [{"name": "keys", "secret": keys}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": pod.POD_SECURITY,
    } | {field: workers[field] for field in _FROM_THE_WORKERS if workers.get(field)}
    wanted = {
        "replicas": 1,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": metadata.labels(name) | selector}, "spec": pod_spec},
    }
    return metadata.child(DEPLOYMENT, resource, wanted, name=name_for(name))
