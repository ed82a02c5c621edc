"""The config that a pod template carries to its worker.

It holds only the worker's own fields, and none that is at its default. So scaling, a rollout setting or
an operator that knows more fields leaves the text, and with it the pods, as they are.
"""

import json

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import WorkerSpec
from diffusion_api.validation import judge

CONFIG_VERSION = 1


def encode(name: str, spec: WorkerSpec) -> str:
    fields = spec.model_dump(mode="json", include=set(WorkerSpec.model_fields), exclude_defaults=True)
    if (
        spec.accelerator.memory_budget is not None
    ):  # The budget chooses what is unset, so a default is a choice.
        fields |= spec.model_dump(mode="json", include={"offload", "serving"}, exclude_unset=True)
    config = {"version": CONFIG_VERSION, "name": name, "spec": fields}
    # The kubelet expands $(NAME) in a variable's value. Written as an escape, a user's $ stays text.
    return json.dumps(config, sort_keys=True, separators=(",", ":")).replace("$", "\\u0024")


def decode(text: str) -> tuple[str, WorkerSpec]:
    try:
        config = json.loads(text)
        version, name, fields = config["version"], str(config["name"]), config["spec"]
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(Reason.CONFIG_UNREADABLE, f"The worker config is malformed: {error!r}.") from error
    if version != CONFIG_VERSION:
        message = f"The worker config has version {version}, and this worker reads {CONFIG_VERSION}."
        raise Failure(Reason.CONFIG_UNREADABLE, message)
    return name, judge(fields, WorkerSpec).require()
