"""Tells whether a change can reach running workers through their live config. This module does no I/O.

A live change leaves the pod template as it is. The Deployment records the new entry of the live config beside
that template, and the ConfigMap is built from the record.
"""

from dataclasses import replace

from diffusion_api import names, pins
from diffusion_api.live_config import ModelEntry
from diffusion_api.pins import Pins
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model, Spec, WorkerSpec
from diffusion_api.validation import validate_spec
from diffusion_kube.objects import Object, condition
from diffusion_operator.deployment.pods.view import PodView
from diffusion_operator.deployment.pods.workers import Workers, restarts
from diffusion_operator.deployment.resources import live_volume, metadata, pod
from diffusion_operator.deployment.resources.sizing import Sizing
from diffusion_operator.deployment.resources.worker_template import TemplateInputs
from diffusion_operator.deployment.resources.worker_volumes import storage
from diffusion_operator.deployment.rollout.applied_template import AppliedTemplate

_A_NEW_WORKER_MAY_DO = (Reason.MEMORY_BUDGET_TOO_SMALL, Reason.RESTART_NEEDED)
_OLD_IMAGE = "No worker reports a live config, so the image may be older than the operator."


def inputs_of(entry: ModelEntry | None, template: Object, inputs: TemplateInputs) -> TemplateInputs | None:
    """These inputs, with the config and the commits of an entry, and the sizes of a template."""
    if not entry:
        return None
    around = inputs.spec.model_dump(mode="json", exclude=set(WorkerSpec.model_fields), exclude_unset=True)
    spec, sizing = validate_spec(around | entry.fields, Spec).spec, Sizing.on(template)
    needs = sizing.needs if sizing else None
    revision = replace(inputs.revision, commit=entry.commit, pins=entry.pins, needs=needs)
    return TemplateInputs(inputs.name, spec, revision) if spec else None


def inputs_before(known: AppliedTemplate, inputs: TemplateInputs) -> TemplateInputs | None:
    """What `known` stands for, if the spec differs from that in live fields alone. Commits do not count."""
    before = inputs_of(known.entry, known.template, inputs)
    if not before or before.hash != known.inputs_hash:
        return None
    old, new = (ModelEntry.of(inputs.name, each.spec) for each in (before, inputs))
    return before if old != new and old.loads_like(new) else None


def carried_pins(
    before: ModelEntry | None, model: Model, checked: Model | None = None, found: Pins = ()
) -> Pins:
    """The pins of a changed model. A URI that it had before keeps its pin, and the links keep theirs.

    A new URI gets the pin that a preflight of the `checked` model has `found`.
    """
    commits = pins.by_uri(checked, found) if checked else {}
    if not before:
        return pins.of_model(model, commits, pins.of_links(found))
    old = before.spec().model
    kept = dict.fromkeys(pins.movable(old), "") | pins.by_uri(old, before.pins)
    return pins.of_model(model, commits | kept, pins.of_links(before.pins))


def applied_live(known: AppliedTemplate, inputs: TemplateInputs, workers: Workers) -> AppliedTemplate | None:
    """`known` with the change as its live config, if its workers can take the change as they are."""
    before = inputs_before(known, inputs)
    if not before or _obstacle(known, inputs, workers):
        return None
    if before.revision.needs != inputs.revision.needs or not before.entry.loads_like(inputs.entry):
        return None
    live = None if inputs.entry == pod.entry_of(known.template) else inputs.entry
    return AppliedTemplate(template=known.template, inputs_hash=inputs.hash, live=live)


def why_it_lapsed(known: AppliedTemplate, inputs: TemplateInputs, workers: Workers) -> str:
    """Why a change that was made live needs a rollout after all, if it does."""
    if not known.live:
        return ""
    for view in _pods_of(known, workers):
        report, scheduling = view.report, condition(view.pod, "PodScheduled").get("message", "")
        if report and view.ready and not report.live_digest:
            return _OLD_IMAGE
        error = report.live_error if report and report.live_digest == known.live.digest else None
        if error and error.reason in _A_NEW_WORKER_MAY_DO:
            return f"The running ones cannot take it, and new ones may. {error.message}"
        for claim in unused_claims(known.template, inputs.spec):
            if f'persistentvolumeclaim "{claim}"' in scheduling:
                return f"The pods still mount the PVC {claim}, which is gone."
    return ""


def why_not_live(known: AppliedTemplate, inputs: TemplateInputs, workers: Workers) -> str:
    """Why serving workers are replaced for a change to live fields. It is empty for any other rollout."""
    if known.inputs_hash == inputs.hash:
        return why_it_lapsed(known, inputs, workers)
    if not any(view.ready for view in _pods_of(known, workers)):
        return ""
    if inputs_before(known, inputs):
        return _obstacle(known, inputs, workers)
    secret = _new_secret(known, inputs.spec.model)
    return f"The pods do not have the Secret {secret}." if secret else ""


def unused_claims(template: Object, spec: Spec) -> list[str]:
    """The PVCs of LoRAs that live changes have removed. The pods keep them until the next rollout."""
    entry = pod.entry_of(template)
    try:
        first = entry.spec().model if entry else spec.model
    except Failure:
        return []
    had = _mounted(spec.model_copy(update={"model": first})) - _mounted(spec)
    return sorted(filter(None, map(_claim_at, had)))


def _obstacle(known: AppliedTemplate, inputs: TemplateInputs, workers: Workers) -> str:
    if not live_volume.file_of(known.template):
        return "The pods were made by an earlier release of the operator, and mount no live config."
    has = {mount["mountPath"] for mount in pod.worker_of(known.template["spec"])["volumeMounts"]}
    if missing := min(_mounted(inputs.spec) - has, default=None):
        return f"The pods do not mount the PVC {_claim_at(missing) or inputs.spec.model.cache_claim_name}."
    return "" if any(map(_takes_changes, _pods_of(known, workers))) else _OLD_IMAGE


def _takes_changes(view: PodView) -> bool:
    """A worker that keeps failing would see a correction only after the kubelet's back-off."""
    report = view.report
    return bool(report and report.live_digest and (view.ready or not (report.error or restarts(view))))


def _new_secret(known: AppliedTemplate, model: Model) -> str | None:
    """A Secret that has come together with other LoRAs."""
    try:
        old = known.entry.spec().model if known.entry else model
    except Failure:
        return None
    if old.uri != model.uri or set(model.uris) <= set(old.uris):
        return None
    had, new = ((each.token_secret_ref, each.credentials_secret_ref) for each in (old, model))
    return min((secret.name for secret in new if secret and secret not in had), default=None)


def _pods_of(known: AppliedTemplate, workers: Workers) -> list[PodView]:
    wanted = metadata.template_hash(known.template)
    return [view for view in workers.live if metadata.template_hash(view.pod) == wanted]


def _mounted(spec: Spec) -> set[str]:
    return {mount["mountPath"] for mount in storage(spec).mounts}


def _claim_at(path: str) -> str | None:
    folder, _, claim = path.rpartition("/")
    return claim if folder == names.CLAIMS_DIR else None
