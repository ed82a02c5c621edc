"""Foresees, with no device, whether a worker would start."""

import tempfile
from pathlib import Path

import psutil

from diffusion_api import uri
from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import Report, Stage
from diffusion_api.spec import WorkerSpec
from diffusion_worker.weights import hub, sources


def resolve_commit(spec: WorkerSpec) -> Report:
    source = uri.parse(spec.model.uri)
    commit = hub.commit_of(source) if isinstance(source, uri.HubModel) else None
    return Report(stage=Stage.FETCHING, revision=commit, fallback_reasons=[])


def check(spec: WorkerSpec, folders: sources.Folders, fetch: bool, memory_limit: int | None = None) -> Report:
    """The report that a worker would give, or the Failure that it would exit with."""
    with tempfile.TemporaryDirectory() as scratch:
        if fetch or not spec.model.uri.startswith("hf://"):
            found = sources.resolve(spec.model, folders, lambda _: None)
        else:
            found = sources.outline(spec.model, folders, Path(scratch))
        report = plan(spec, found)
    # This process has the libraries loaded that a rank has, so it is the measure of a rank with no weights.
    memory = psutil.Process().memory_info()
    idle, weights = memory.rss - memory.shared, report.host_bytes or 0
    if memory_limit is not None and idle + weights > memory_limit:
        sizes = f"{weights >> 20}Mi for its weights, and about {round(idle / 2**27) << 7}Mi for itself"
        message = f"resources.limits.memory is {memory_limit >> 20}Mi. A worker needs {sizes}."
        raise Failure(Reason.HOST_OUT_OF_MEMORY, message)
    return report


def plan(spec: WorkerSpec, found: sources.Sources) -> Report:
    # torch and diffusers take seconds to import, which a missing model need not wait for.
    from diffusion_worker.platforms.registry import platform_class
    from diffusion_worker.runtime import adapt, planning
    from diffusion_worker.weights.survey import survey

    platform = platform_class(spec.accelerator.type)
    adapt.check_attention(spec.attention_backend, platform)
    forecast = planning.forecast(survey(found.root, spec.model, found.outline), spec, platform.can_offload)
    return Report(
        stage=Stage.PLANNING,
        platform=spec.accelerator.type,
        revision=found.revision,
        fallback_reasons=planning.tolerate(forecast.fallbacks, spec),
        **forecast.report_fields(),
    )
