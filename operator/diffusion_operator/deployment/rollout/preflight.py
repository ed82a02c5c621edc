"""The preflight: a Job that checks a changed config before it replaces one that works.

The Job also resolves each hf:// branch or tag to a commit, so that all workers load the same weights.
The operator keeps no other record: the Job's annotations say which config it checks and which attempt it is.
If one Job cannot report all the commits, the next gets those that are known, and goes on from there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from diffusion_api import pins, uri
from diffusion_api.pins import Pins
from diffusion_api.reasons import Reason, is_transient
from diffusion_api.report import Finding, Report
from diffusion_api.spec import Model, Spec
from diffusion_kube.client import KubeClient
from diffusion_kube.objects import (
    JOB,
    Object,
    annotation,
    condition,
    dig,
    key_of,
    seconds,
)
from diffusion_kube.pods import is_running, worker_status
from diffusion_kube.resource import RESOURCE_LABEL
from diffusion_operator.deployment.pods import diagnosis
from diffusion_operator.deployment.pods.view import PodView
from diffusion_operator.deployment.resources import metadata, preflight_job
from diffusion_operator.deployment.resources.preflight_job import JobConfig
from diffusion_operator.deployment.resources.revision import ResolvedRevision
from diffusion_operator.deployment.resources.sizing import is_sized
from diffusion_operator.deployment.rollout import earlier_releases
from diffusion_operator.deployment.status.observation import NotReadyCause

_START_TIMEOUT_SECONDS = 300  # A Job that has not started after this long is skipped.
_BASE_BACKOFF_SECONDS = 10
_MAX_BACKOFF_SECONDS = 600
_COMMIT_PATTERN = "[0-9a-f]{40}"
_UNSIZED = " The pods may not be sized. Once a worker serves, `diffusionctl restart` plans them again."
# If the Job cannot start for one of these reasons, a new worker could not start either.
_WOULD_STOP_WORKERS = (Reason.IMAGE_PULL_FAILED, Reason.CONTAINER_CONFIG_ERROR, Reason.CLAIM_MISSING)


@dataclass(frozen=True)
class PreflightPending:
    """The outcome of a preflight that has not passed: it is running, or has failed. The change must wait."""

    cause: NotReadyCause
    requeue_after: float | None = None
    needs_new_job: bool = False
    pins: Pins = ()  # Set if the Job has passed, and the next one must find the remaining pins.


def is_needed(config: JobConfig, protects: bool) -> bool:
    """Whether a changed config needs a preflight: to be checked, to resolve a commit or to size the pods."""
    spec = config.spec
    resolves = can_move(spec.model) or spec.model.asks_for_modular
    return spec.rollout.preflight and (protects or config.at_zero or resolves or is_sized(spec))


def can_move(model: Model) -> bool:
    return any(uri.parse(text).revision_can_move for text in model.fixed_uris)


async def run(
    client: KubeClient,
    config: JobConfig,
    protects: bool,
    pods: Sequence[PodView],
    now: float,
) -> ResolvedRevision | PreflightPending:
    """Advance the preflight of a resource's own change."""
    return await advance(client, config, await _own_jobs(client, config.resource), protects, pods, now)


async def advance(
    client: KubeClient,
    config: JobConfig,
    found: Sequence[Object],
    protects: bool,
    pods: Sequence[PodView],
    now: float,
    may_start: bool = True,
) -> ResolvedRevision | PreflightPending:
    """Advance a preflight without waiting for it: delete stale Jobs, read the current one, or create one.

    A Job that `protects` a config that works, whether that serves or sleeps, must pass. Any other is skipped
    if it fails for a passing cause.
    """
    _, spec, image, *_ = config
    wanted = preflight_job.check_hash(config)
    matching = [job for job in found if annotation(job, metadata.CONFIG_HASH) == wanted]
    job = max(matching, key=_attempt, default=None)
    for other in found:
        if other is not job:
            await client.delete(JOB, key_of(other))

    if job:
        outcome = evaluate(job, pods, spec, image, protects, now)
    else:
        outcome = PreflightPending(_running_cause(None), needs_new_job=True)
    if isinstance(outcome, PreflightPending) and outcome.needs_new_job and may_start:
        last_failure = outcome.cause.finding if job else None
        if outcome.pins:
            config, last_failure = config._replace(pins=outcome.pins), _last_failure(job)
        manifest = preflight_job.job(config, protects, _attempt(job) + 1, last_failure)
        await client.apply(JOB, key_of(manifest), manifest)
    return outcome


async def delete_jobs(client: KubeClient, resource: Object) -> None:
    for job in await _own_jobs(client, resource):
        await client.delete(JOB, key_of(job))


def evaluate(
    job: Object, pods: Sequence[PodView], spec: Spec, image: str, protects: bool, now: float
) -> ResolvedRevision | PreflightPending:
    """Decide from a Job and its pod whether the change may be rolled out. This does no I/O."""
    view = _pod_of(job, pods)
    terminated = dig(worker_status(view.pod), "state", "terminated") if view else None
    report = Report.parse(terminated.get("message", "")) if terminated else None
    if terminated and terminated["exitCode"] == 0 and report and not report.error:
        if not report.is_from_an_old_image:
            return _after_success(job, report, spec, image)
        report = report.model_copy(update={"error": earlier_releases.old_image_cause(image).finding})

    diagnosed = diagnosis.diagnose(view) if view else None
    if ended_at := dig(terminated, "finishedAt") or _end_time(job):
        failure = report.error if report and report.error else _unreported_failure(job, diagnosed)
        return _after_failure(job, failure, seconds(ended_at), spec, image, protects, now)
    if diagnosed and diagnosed.reason in _WOULD_STOP_WORKERS:
        return PreflightPending(
            _failed_cause(diagnosed) if protects else NotReadyCause(diagnosed, stalled=False)
        )
    if view and is_running(view.pod):
        return PreflightPending(_running_cause(job))
    return _before_start(job, diagnosed, spec, image, now)


def _after_success(
    job: Object, report: Report, spec: Spec, image: str
) -> ResolvedRevision | PreflightPending:
    """Take the commits from a report."""
    uris, reported = pins.movable(spec.model), tuple(map(_commit, report.pins or ()))
    known = pins.decode(annotation(job, metadata.PINS))
    found = (pins.listed(known) + reported)[: len(uris)]
    links = pins.for_links((report.links or {}) | pins.of_links(known))
    if len(reported) == pins.PER_REPORT and len(found) < len(uris):
        return PreflightPending(_running_cause(job), needs_new_job=True, pins=found + links)
    commit = _commit(report.revision) if uri.parse(spec.model.uri).revision_can_move else None
    skipped = None
    if loose := [text for text, pin in zip(uris, found, strict=False) if not pin]:
        skipped = (
            f"The Hub gave no commit for {len(loose)} of the URIs, such as {loose[0]}. "
            "Each worker resolves them itself."
        )
    needs = report.needs if is_sized(spec) else None
    return ResolvedRevision(
        image, commit or None, skipped, (found if any(found) else ()) + links, needs, report.makes_videos
    )


def _commit(revision: str | None) -> str:
    """A revision becomes an argument of the workers, so nothing but a commit hash is accepted."""
    return revision if revision and re.fullmatch(_COMMIT_PATTERN, revision) else ""


def _after_failure(
    job: Object, failure: Finding, ended_at: float, spec: Spec, image: str, protects: bool, now: float
) -> ResolvedRevision | PreflightPending:
    """Retry a failed Job with exponential back-off."""
    if not protects and (is_transient(failure.reason) or failure.reason == Reason.PREFLIGHT_FAILED):
        # The Job had nothing to protect. A worker with a warm cache can start without the Hub.
        loose = "Each worker resolves the model's commit itself. " if can_move(spec.model) else ""
        skipped = f"{loose}{failure.message}{_UNSIZED if is_sized(spec) else ''}"
        return ResolvedRevision(image, preflight_skipped=skipped)
    backoff = min(_BASE_BACKOFF_SECONDS * 2 ** min(_attempt(job) - 1, 10), _MAX_BACKOFF_SECONDS)
    left = ended_at + backoff - now
    return PreflightPending(_failed_cause(failure), left if left > 0 else None, needs_new_job=left <= 0)


def _before_start(
    job: Object, diagnosed: Finding | None, spec: Spec, image: str, now: float
) -> ResolvedRevision | PreflightPending:
    """Wait for a Job to start, and skip it after a timeout. A config that failed before is never skipped."""
    timeout = min(_START_TIMEOUT_SECONDS, spec.rollout.startup_timeout_seconds)
    left = seconds(job["metadata"]["creationTimestamp"]) + timeout - now
    if left > 0 or _last_failure(job):
        return PreflightPending(_running_cause(job), left if left > 0 else None)
    why = (f" {diagnosed.message}" if diagnosed else "") + (_UNSIZED if is_sized(spec) else "")
    return ResolvedRevision(image, preflight_skipped=f"The Job did not start within {timeout} seconds.{why}")


async def _own_jobs(client: KubeClient, resource: Object) -> list[Object]:
    return [job for job in await list_jobs(client, resource) if not preflight_job.member_of(job)]


async def list_jobs(client: KubeClient, resource: Object) -> list[Object]:
    """A resource's Jobs. A pool's include those of its members."""
    key = key_of(resource)
    selector = f"{RESOURCE_LABEL}={key.name}"
    found = await client.list_objects(JOB, key.namespace, labelSelector=selector)
    return [
        job for job in found if metadata.owns(resource, job) and "deletionTimestamp" not in job["metadata"]
    ]


def has_ended(job: Object, pods: Sequence[PodView]) -> bool:
    view = _pod_of(job, pods)
    return bool(_end_time(job) or (view and dig(worker_status(view.pod), "state", "terminated")))


def _pod_of(job: Object, pods: Sequence[PodView]) -> PodView | None:
    uid = job["metadata"]["uid"]
    return next(
        (view for view in pods if dig(view.pod, "metadata", "labels", preflight_job.UID_LABEL) == uid), None
    )


def _end_time(job: Object) -> str | None:
    times = (condition(job, kind).get("lastTransitionTime") for kind in ("Failed", "Complete"))
    return next(filter(None, times), None)


def _attempt(job: Object | None) -> int:
    return int(annotation(job, preflight_job.ATTEMPT) or 0)


def _last_failure(job: Object | None) -> Finding | None:
    text = annotation(job, preflight_job.LAST_FAILURE)
    return Finding.model_validate_json(text) if text else None


def _running_cause(job: Object | None) -> NotReadyCause:
    """The cause to report while a Job runs. During a retry it is the previous attempt's failure."""
    if last_failure := _last_failure(job):
        return NotReadyCause(last_failure, stalled=True)
    return NotReadyCause.of(Reason.PREFLIGHT_RUNNING, Reason.PREFLIGHT_RUNNING.meaning)


def _failed_cause(failure: Finding) -> NotReadyCause:
    message = f"The preflight failed, so nothing was changed. {failure.message}"
    return NotReadyCause(failure.model_copy(update={"message": message}), stalled=True)


def _unreported_failure(job: Object, diagnosed: Finding | None) -> Finding:
    """The failure of a Job that ended without reporting an error of its own."""
    message = diagnosed.message if diagnosed else condition(job, "Failed").get("message", "Its pod is gone.")
    return NotReadyCause.of(Reason.PREFLIGHT_FAILED, message).finding
