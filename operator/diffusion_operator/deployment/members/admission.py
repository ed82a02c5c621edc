"""Takes each member's change through its preflight, and then into the pool's live config."""

from dataclasses import replace

from diffusion_api import pins
from diffusion_api.live_config import ModelEntry
from diffusion_api.pool import PoolPodSpec, missing_claims
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Spec
from diffusion_api.validation import validate_membership
from diffusion_kube.client import ApiError, KubeClient
from diffusion_kube.objects import JOB, Object, dig, key_of
from diffusion_operator.deployment import events
from diffusion_operator.deployment.members.roster import Member, Roster, check_room
from diffusion_operator.deployment.resources import pod
from diffusion_operator.deployment.resources.preflight_job import InPool, JobConfig, member_of
from diffusion_operator.deployment.resources.revision import ResolvedRevision
from diffusion_operator.deployment.resources.worker_template import TemplateSettings
from diffusion_operator.deployment.rollout import preflight
from diffusion_operator.deployment.rollout.live_change import carried_pins
from diffusion_operator.deployment.rollout.preflight import PreflightPending
from diffusion_operator.deployment.state import REFUSED_POLL_SECONDS, ReconcileState
from diffusion_operator.deployment.status.observation import NotReadyCause

# For new members, and as many again for changes to the others, which must not wait behind long downloads.
MAX_JOBS = 4


class Admission:
    """One pass over a pool's members. It changes the roster's entries, and sets each member's cause."""

    def __init__(
        self, client: KubeClient, settings: TemplateSettings, state: ReconcileState, roster: Roster
    ) -> None:
        self._client, self._settings, self._state, self._roster = client, settings, state, roster
        self._jobs: dict[str, list[Object]] = {}
        self._running: set[str] = set()  # The members whose Job has not ended.
        self._checking: set[str] = set()  # Those whose Job is still needed.

    async def run(self) -> list[Object]:
        """Returns the Jobs to delete once the live config is written."""
        for job in await preflight.list_jobs(self._client, self._state.resource):
            if name := member_of(job):
                self._jobs.setdefault(name, []).append(job)
                if not preflight.has_ended(job, self._state.preflight_pods_of(name)):
                    self._running.add(name)
        # Members that have had a Job come last, so that the retries of broken ones keep nobody waiting.
        for member in sorted(self._roster.members, key=lambda each: (each.name in self._jobs, each.name)):
            try:
                member.cause = await self._admit(member)
            except Failure as failure:
                member.cause = NotReadyCause.of(failure.reason, failure.message)
            except ApiError as error:
                if not error.rejects_object:
                    raise
                member.cause = NotReadyCause.of(Reason.CHILD_REJECTED, f"For its preflight: {error.message}.")
                self._state.requeue_delays.append(REFUSED_POLL_SECONDS)
        return [job for name, jobs in self._jobs.items() if name not in self._checking for job in jobs]

    async def _admit(self, member: Member) -> NotReadyCause | None:
        (validation, wanted), pods = member.wanted, self._state.validation.spec
        spec, entries = validation.spec, self._roster.entries
        if not spec or not wanted:
            return NotReadyCause.of_invalid(validation)
        if isinstance(pods, PoolPodSpec) and missing_claims(pods.of_pool, spec):
            return NotReadyCause.of_invalid(validate_membership(pods.of_pool, spec))
        if member.is_up_to_date(entries.get(member.name)):
            return None
        if not isinstance(pods, PoolPodSpec) or not self._pods_can_read(spec):
            message = f"It waits for the spec of the pool {self._state.key.name} to be rolled out."
            return NotReadyCause.of(Reason.POOL_NOT_READY, message)
        check_room(entries, wanted, spec)

        # A change to live fields keeps the commits that are known, or it would load the model again.
        old = _before_a_live_change(entries.get(member.name), wanted)
        commit, carried = old.commit if old else None, carried_pins(old, spec.model)
        if pods.rollout.preflight:
            model = pins.apply(spec.model, commit, carried)
            checked = validate_membership(pods.of_pool, spec.model_copy(update={"model": model})).require()
            outcome = await self._preflight(member, pods, checked, pins.links_only(carried))
            if isinstance(outcome, PreflightPending):
                self._checking.add(member.name)
                self._state.requeue_delays.append(outcome.requeue_after)
                return outcome.cause
            carried = carried_pins(old, spec.model, model, outcome.pins)
            commit, member.preflight_says_videos = commit if old else outcome.commit, outcome.makes_videos
        entries[member.name] = ModelEntry.of(member.name, spec, commit, carried)
        return None

    def _pods_can_read(self, spec: Spec) -> bool:
        """Whether the pool has a Deployment, and its template mounts the member's PVCs."""
        volumes = dig(self._state.workers.template, "spec", "volumes") or ()
        mounted = {dig(volume, "persistentVolumeClaim", "claimName") for volume in volumes}
        return bool(self._state.deployment) and set(spec.claims) <= mounted

    async def _preflight(
        self, member: Member, pods: PoolPodSpec, spec: Spec, known: pins.Pins
    ) -> ResolvedRevision | PreflightPending:
        state, name, entries = self._state, member.name, self._roster.entries
        image = pod.worker_of(state.workers.template["spec"])["image"]
        config = JobConfig(state.resource, spec, image, self._settings, known, in_pool=InPool(pods, name))
        rivals = [other for other in self._running - {name} if (other in entries) == (name in entries)]
        may_start, jobs = len(rivals) < MAX_JOBS, self._jobs.get(name, [])
        was_served = any(dig(member.resource, "status", field) for field in ("pool", "readyTemplateHash"))
        protects = was_served or state.has_something_to_lose
        outcome = await preflight.advance(
            self._client, config, jobs, protects, state.preflight_pods_of(name), state.now, may_start
        )
        if isinstance(outcome, ResolvedRevision):
            if skipped := outcome.preflight_skipped:
                event = events.build(member.resource, Reason.PREFLIGHT_SKIPPED, skipped, state.now)
                await events.post(self._client, member.resource, event)
        elif outcome.needs_new_job and may_start:
            self._running.add(name)
        elif outcome.needs_new_job and not jobs:
            message = f"Its preflight waits for its turn. A pool runs {MAX_JOBS} at a time."
            return replace(outcome, cause=NotReadyCause.of(Reason.PREFLIGHT_RUNNING, message))
        return outcome


async def delete_jobs(client: KubeClient, jobs: list[Object]) -> None:
    for job in jobs:
        await client.delete(JOB, key_of(job))


def _before_a_live_change(old: ModelEntry | None, wanted: ModelEntry) -> ModelEntry | None:
    """The member's entry, if its spec differs from that in live fields alone."""
    try:
        return old if old and wanted.loads_like(ModelEntry(name=old.name, fields=old.fields)) else None
    except Failure:  # Somebody has edited the ConfigMap.
        return None
