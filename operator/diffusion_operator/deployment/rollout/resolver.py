"""Finds the image and the Hub commits that a resource's workers are to run, with a preflight if need be."""

from dataclasses import replace

from diffusion_api import pins
from diffusion_api.pins import Pins
from diffusion_api.pool import PoolPodSpec, member_spec, missing_claims
from diffusion_api.reasons import Reason
from diffusion_api.report import Finding
from diffusion_api.spec import Spec
from diffusion_api.validation import validate_spec
from diffusion_kube.client import KubeClient
from diffusion_kube.objects import DEPLOYMENT, annotation
from diffusion_operator.deployment import events
from diffusion_operator.deployment.resources import metadata, pod, worker_template, workload
from diffusion_operator.deployment.resources.preflight_job import InPool, JobConfig
from diffusion_operator.deployment.resources.revision import ResolvedRevision, config_hash, deployed_revision
from diffusion_operator.deployment.resources.sizing import Sizing, is_sized
from diffusion_operator.deployment.resources.worker_template import TemplateInputs, TemplateSettings
from diffusion_operator.deployment.rollout import decision, live_change, preflight
from diffusion_operator.deployment.rollout.decision import SpecChange
from diffusion_operator.deployment.rollout.image_upgrade import ImageUpgrader
from diffusion_operator.deployment.rollout.preflight import PreflightPending
from diffusion_operator.deployment.rollout.rollback import RolloutRecord, known_templates
from diffusion_operator.deployment.state import ReconcileState


class RevisionResolver:
    """Reuses the revision that the Deployment has recorded, for as long as the config stays the same."""

    def __init__(self, client: KubeClient, upgrader: ImageUpgrader, settings: TemplateSettings) -> None:
        self._client, self._upgrader, self._settings = client, upgrader, settings

    async def resolve(self, state: ReconcileState, spec: Spec) -> ResolvedRevision | PreflightPending:
        image, deployment = await self._choose_image(state, spec), state.deployment
        if isinstance(spec, PoolPodSpec):
            return await self._check_pool_change(state, spec, image)
        wanted, record = config_hash(state.key.name, spec, image), RolloutRecord.on(deployment)
        if annotation(deployment, metadata.CONFIG_HASH) == wanted:
            deployed = deployed_revision(deployment, image)
            # After a skipped preflight or a rollback, the status says that something is amiss.
            may_pin = (
                spec.rollout.preflight
                and not deployed.preflight_skipped
                and not (record and record.rolled_back)
            )
            if may_pin and any(view.has_unpinned_links for view in state.workers.updated):
                return await self._pin_links(state, spec, deployed)
            return await self._check_pod_change(state, spec, deployed)
        if record and record.saved.config_hash == wanted:  # The spec has gone back to what was Ready.
            sizing = Sizing.on(record.saved.template)
            needs = sizing.needs if sizing else None
            saved = ResolvedRevision(image, record.saved.commit, None, pins.decode(record.saved.pins), needs)
            return await self._check_pod_change(state, spec, saved)
        if before := _before_a_live_change(state, spec, image):
            return await self._check_live_change(state, spec, before)
        return await self._check_config(state, spec, image)

    async def _check_pool_change(
        self, state: ReconcileState, spec: PoolPodSpec, image: str
    ) -> ResolvedRevision | PreflightPending:
        """A pool has no model of its own, so a change to its pods is tried with a member that has worked."""
        revision, workers = ResolvedRevision(image), state.workers
        change = SpecChange(state.resource, spec, revision, self._settings)
        at_risk = state.has_something_to_lose or state.at_zero
        if not (spec.rollout.preflight and at_risk and decision.starts_a_rollout(change, workers)):
            return revision
        is_seen = image != pod.worker_of(workers.template["spec"]).get("image")
        is_seen = is_seen or decision.changes_what_a_preflight_sees(change, workers)
        if not is_seen or not (probe := _probe(state, spec)):
            return revision
        name, checked, links = probe
        outcome = await self._run_preflight(state, checked, image, links, InPool(spec, name, is_probe=True))
        if isinstance(outcome, ResolvedRevision):
            return revision
        finding = outcome.cause.finding
        message = f"The pool's change is tried with the member {name}. {finding.message}"
        told = Finding(**finding.model_dump() | {"message": message})
        return replace(outcome, cause=replace(outcome.cause, finding=told))

    async def _check_config(
        self, state: ReconcileState, spec: Spec, image: str, known: Pins = ()
    ) -> ResolvedRevision | PreflightPending:
        if not preflight.is_needed(self._job_config(state, spec, image), state.has_something_to_lose):
            return ResolvedRevision(image)
        return await self._run_preflight(state, spec, image, known)

    async def _check_live_change(
        self, state: ReconcileState, spec: Spec, before: TemplateInputs
    ) -> ResolvedRevision | PreflightPending:
        """Only new LoRAs are resolved. The pods keep their sizes too, unless they are replaced anyway."""
        kept, carried = before.revision, live_change.carried_pins(before.entry, spec.model)
        pinned = pins.apply(spec.model, kept.commit, carried)
        links = pins.links_only(kept.pins)
        outcome = await self._check_config(
            state, spec.model_copy(update={"model": pinned}), kept.image, links
        )
        if isinstance(outcome, PreflightPending):
            return outcome
        revision = replace(
            outcome,
            commit=kept.commit,
            pins=live_change.carried_pins(before.entry, spec.model, pinned, outcome.pins),
            needs=kept.needs if is_sized(spec) else None,
        )
        if not revision.preflight_skipped and preflight.can_move(
            pins.apply(spec.model, kept.commit, revision.pins)
        ):
            # What an earlier preflight has left unresolved stays so.
            revision = replace(
                revision, preflight_skipped=annotation(state.deployment, metadata.PREFLIGHT_SKIPPED)
            )
        if decision.starts_a_rollout(
            SpecChange(state.resource, spec, revision, self._settings), state.workers
        ):
            return replace(revision, needs=outcome.needs)
        return revision

    async def _choose_image(self, state: ReconcileState, spec: Spec) -> str:
        if spec.image:
            return spec.image
        record = RolloutRecord.on(state.deployment)
        if record and record.holds_image(spec):
            return record.image
        # A resource in the middle of a rollout has no serving worker just now, but it has one to lose.
        choice = await self._upgrader.image_for(state.deployment, state.serving or record is not None)
        state.image_note = choice.note
        return choice.image

    async def _check_pod_change(
        self, state: ReconcileState, spec: Spec, revision: ResolvedRevision
    ) -> ResolvedRevision | PreflightPending:
        """The config has been checked, but a change to the pod around it may need a preflight.

        So does the rollout of pods that are to be sized and are not yet. The commits stay.
        """
        revision = revision if is_sized(spec) else replace(revision, needs=None)
        change, workers = SpecChange(state.resource, spec, revision, self._settings), state.workers
        if not spec.rollout.preflight or not decision.starts_a_rollout(change, workers):
            return revision
        at_risk = state.has_something_to_lose or state.at_zero
        lacks_sizes = is_sized(spec) and not revision.needs
        if not lacks_sizes and not (at_risk and decision.changes_what_a_preflight_sees(change, workers)):
            return revision
        return await self._check_again(state, spec, revision)

    async def _pin_links(
        self, state: ReconcileState, spec: Spec, revision: ResolvedRevision
    ) -> ResolvedRevision | PreflightPending:
        """A new resource may start with no Job that reads its model, and a worker then finds its links."""
        outcome = await self._check_again(state, spec, revision, has_links=True)
        if isinstance(outcome, PreflightPending) or outcome.pins != revision.pins:
            return outcome
        loose = "Each worker resolves the repositories that the index names itself."
        return replace(outcome, preflight_skipped=f"{loose} {outcome.preflight_skipped or ''}".strip())

    async def _check_again(
        self, state: ReconcileState, spec: Spec, revision: ResolvedRevision, has_links: bool = False
    ) -> ResolvedRevision | PreflightPending:
        """The commits stay. Only links that had none may gain one."""
        spec = spec.model_copy(update={"model": pins.apply(spec.model, revision.commit)})
        outcome = await self._run_preflight(state, spec, revision.image, revision.pins, has_links=has_links)
        if isinstance(outcome, PreflightPending):
            return outcome
        kept = pins.listed(revision.pins) + pins.links_only((*outcome.pins, *revision.pins))
        return replace(outcome, commit=revision.commit, pins=kept, needs=outcome.needs or revision.needs)

    async def _run_preflight(
        self,
        state: ReconcileState,
        spec: Spec,
        image: str,
        known: Pins = (),
        in_pool: InPool | None = None,
        has_links: bool = False,
    ) -> ResolvedRevision | PreflightPending:
        resource, pods = state.resource, in_pool.pods if in_pool else spec
        if not state.preflight_pods:
            # The Job is built from the workers' pod template, so a dry run first checks that template.
            revision = ResolvedRevision(image)
            template = worker_template.build(TemplateInputs(state.key.name, pods, revision), self._settings)
            manifest = workload.deployment(resource, pods, revision, template)
            await self._client.apply(DEPLOYMENT, state.key, manifest, dry_run=True)
        job, protects = (
            self._job_config(state, spec, image, known)._replace(in_pool=in_pool, has_links=has_links),
            state.has_something_to_lose,
        )
        outcome = await preflight.run(self._client, job, protects, state.preflight_pods, state.now)
        if isinstance(outcome, ResolvedRevision) and outcome.preflight_skipped:
            event = events.build(resource, Reason.PREFLIGHT_SKIPPED, outcome.preflight_skipped, state.now)
            await events.post(self._client, resource, event)
        return outcome

    def _job_config(self, state: ReconcileState, spec: Spec, image: str, known: Pins = ()) -> JobConfig:
        return JobConfig(state.resource, spec, image, self._settings, known, state.at_zero)


def _probe(state: ReconcileState, pods: PoolPodSpec) -> tuple[str, Spec, Pins] | None:
    """The name of a member that the changed pool can still read, its spec there, and its links' pins."""
    for entry in state.proven_members:
        own = validate_spec(entry.fields, Spec).spec
        if own and not missing_claims(pods.of_pool, own):
            pinned = own.model_copy(update={"model": pins.apply(own.model, entry.commit, entry.pins)})
            return entry.name, member_spec(pods.of_pool, pinned), pins.links_only(entry.pins)
    return None


def _before_a_live_change(state: ReconcileState, spec: Spec, image: str) -> TemplateInputs | None:
    """What is deployed or saved, if the spec differs from that in live fields alone."""
    name, record = state.key.name, RolloutRecord.on(state.deployment)
    checked = (annotation(state.deployment, metadata.CONFIG_HASH), record and record.saved.config_hash)
    for known in known_templates(state.deployment, record):
        before = live_change.inputs_before(known, TemplateInputs(name, spec, ResolvedRevision(image)))
        if before and config_hash(name, before.spec, image) in checked:
            return before
    return None
