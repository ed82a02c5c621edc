"""What `diffusionctl plan` prints: the memory plan, the pod's resources, and perhaps a recommendation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from diffusion_api.fields import as_quantity, quantity
from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import Record
from diffusion_api.report import ComponentReport, Finding
from diffusion_api.spec import Spec
from diffusion_worker.acceleration.shared_passes.separate import reason_against
from diffusion_worker.config import WorkerConfig, choices_to_recommend
from diffusion_worker.pipelines.pipeline_info import PipelineInfo, inspect_pipeline
from diffusion_worker.planner import auto, compression, dry_run, limits
from diffusion_worker.planner.compression import ExpectedSizes
from diffusion_worker.planner.host_estimate import HostEstimate
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.pod_needs import SCRATCH_BYTES, download_bytes
from diffusion_worker.planner.recommendation import Recommendation, recommend
from diffusion_worker.planner.step_times import StepTimes, step_times
from diffusion_worker.platforms.registry import platform_class
from diffusion_worker.requests.defaults import Default, guides
from diffusion_worker.sources.model_files import ModelFiles


class PlanReport(Record):
    """The result of `diffusionctl plan`.

    Device and step figures are for one rank, and host figures for the pod.
    """

    pipeline: str
    revision: str | None
    backend: str
    auto: bool  # A worker chooses its own placement, and this plan is the most offloaded of those.
    sampling: str | None  # What a single file's marks or the table of known models change.
    known_model: dict[str, str] | None  # Its row in the table of known models, and what it was recognised by.
    defaults: dict[str, Any]  # What a request gets for the fields that it leaves out.
    default_sources: dict[str, str]
    ranks: int
    context_ranks: int  # Those that split a request's tokens.
    components: list[ComponentReport]
    ring_bytes: int
    device_bytes: int
    host_bytes: int
    evictable_host_bytes: int | None
    passes: int  # The calls of the DiT in a step.
    trips: int  # How often those copy each block. `step_bytes` and `step_floor_seconds` are for one trip.
    separate_passes: str | None  # Why passes would not share a trip.
    step_bytes: int
    compressed: ExpectedSizes | None  # The other sizes are those of plain blocks.
    link_rate: int
    step_floor_seconds: float
    fallback_reasons: list[Finding]
    error: Finding | None  # What would stop a worker.
    resources: dict[str, dict[str, str]]
    recommendation: Recommendation | None
    step_times: StepTimes | None


@dataclass(frozen=True)
class CheckedPlan:
    """A model's plan without a device, and what would stop a worker from following it."""

    spec: Spec
    info: PipelineInfo
    plan: MemoryPlan
    defaults: Mapping[str, Default]
    error: Failure | None

    @classmethod
    def of(cls, spec: Spec, files: ModelFiles, missing_lora: Failure | None) -> Self:
        config = WorkerConfig.resolve(spec)
        info = inspect_pipeline(files, config.model)
        limit = spec.resources.limits.memory
        memory_limit = None if limit is None else int(quantity(limit))
        plan = limits.plan_to_check(limits.plans_without_device(info, config, memory_limit), memory_limit)
        try:
            if missing_lora:
                raise missing_lora
            limits.check_limits(plan, memory_limit)
            return cls(spec, info, plan, dry_run.check(info, config), None)
        except Failure as failure:
            return cls(spec, info, plan, {}, failure)

    def recommend(self, gpu_bytes: int, link_rate: int) -> Recommendation:
        config, choices = self.plan.config, choices_to_recommend(self.spec)
        possible = auto.possible_plans(self.info, config, choices, platform_class(config.accelerator.type))
        return recommend(possible, gpu_bytes, link_rate)


def make_report(
    spec: Spec,
    files: ModelFiles,
    link_rate: int,
    gpu_bytes: int | None,
    missing_lora: Failure | None = None,
    compute_seconds: float | None = None,
    passes: int | None = None,
) -> PlanReport:
    """The report for a model. `missing_lora` is the failure to fetch its LoRAs, if there was one."""
    checked = CheckedPlan.of(spec, files, missing_lora)
    info, plan, defaults = checked.info, checked.plan, checked.defaults
    config = plan.config
    # Only a run shows whether any other pipeline makes a second pass, or doubles its batch.
    passes = passes or (2 if "true_cfg_scale" in defaults and guides(defaults) else 1)
    refused_cache = any(failure.reason is Reason.CACHE_UNSUPPORTED for failure in plan.fallbacks)
    separate = reason_against(config, config.cache.backend != "none" and not refused_cache)
    trips = passes if separate else 1
    return PlanReport(
        **plan.report_fields(),
        auto=config.chooses_offload,
        context_ranks=config.parallel.layout.context,
        sampling=info.sampling.summary,
        known_model=info.known.as_json if info.known else None,
        defaults={name: each.as_json for name, each in defaults.items()},
        default_sources={name: each.source for name, each in defaults.items()},
        revision=files.revision,
        device_bytes=plan.device_bytes,
        passes=passes,
        trips=trips,
        separate_passes=separate,
        step_bytes=plan.step_bytes,
        compressed=compression.expected_sizes(plan, platform_class(config.accelerator.type)),
        link_rate=link_rate,
        step_floor_seconds=plan.step_bytes / link_rate,
        fallback_reasons=[Finding.of(failure) for failure in plan.fallbacks],
        error=Finding.of(checked.error) if checked.error else None,
        resources=_resources(plan, files),
        recommendation=None if gpu_bytes is None else checked.recommend(gpu_bytes, link_rate),
        step_times=None
        if compute_seconds is None
        else step_times(plan, link_rate, compute_seconds, passes, trips),
    )


def _resources(plan: MemoryPlan, files: ModelFiles) -> dict[str, dict[str, str]]:
    """The pod's requests and limits.

    They leave room to pin all that is offloaded, or to keep it in page cache.
    """
    size = f"{HostEstimate.of(plan).ample_gib}Gi"
    requests = {"memory": size}
    if download := download_bytes(plan.config.model, files):
        requests["ephemeral-storage"] = as_quantity(download + SCRATCH_BYTES)
    return {"requests": requests, "limits": {"memory": size}}
