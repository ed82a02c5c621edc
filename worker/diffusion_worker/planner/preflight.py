"""The preflight, which the operator runs before a rollout to find out whether a worker would start."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from diffusion_api import pins, uri
from diffusion_api.pins import Pins
from diffusion_api.reasons import Failure, is_transient
from diffusion_api.report import Report, Stage
from diffusion_api.spec import Model, WorkerSpec
from diffusion_worker.compat.optional_imports import optional_packages, prepare_libraries
from diffusion_worker.config import WorkerConfig
from diffusion_worker.sources import fetcher, lora_folder
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.sources.pipeline_index import MODULAR_INDEX, STANDARD_INDEX
from diffusion_worker.sources.registry import source_for


def resolve_commit(spec: WorkerSpec, folders: Folders, known: Pins = ()) -> Report:
    """A report that has only the model's current revision, and the pins that follow the `known` ones.

    A modular pipeline's commits depend on which components it uses, so that is checked in full.
    """
    revision = source_for(spec.model.uri).current_revision()
    if _is_remote_and_modular(spec.model):
        return check(spec, folders, fetch=False, known=known)
    return Report(
        stage=Stage.FETCHING, revision=revision, pins=_next_pins(spec, known) or None, fallback_reasons=[]
    )


def _is_remote_and_modular(model: Model) -> bool:
    """A Job that only resolves has no PVC, and runs no init container that could fill another volume."""
    if all(uri.parse(text).is_downloaded for text in model.uris):
        with tempfile.TemporaryDirectory() as scratch, suppress(Failure):  # A worker will report it.
            names = source_for(model.config_uri or model.uri).list_files(
                Folders(Path(scratch), Path(scratch))
            )
            return MODULAR_INDEX in names and STANDARD_INDEX not in names
    return False


def _next_pins(spec: WorkerSpec, known: Pins) -> list[str]:
    """As many pins as a report holds. While the Hub is down they are empty, since a cache may still serve."""
    hub_is_down = False

    def resolve(text: str) -> str:
        nonlocal hub_is_down
        try:
            return "" if hub_is_down else source_for(text).current_revision() or ""
        except Failure as failure:
            if not is_transient(failure.reason):
                lora = next((lora.name for lora in spec.model.loras if lora.uri == text), None)
                subject = f"For the LoRA {lora}" if lora else f"For {text}"
                raise Failure(failure.reason, f"{subject}: {failure.message}") from None
            hub_is_down = True
            return ""

    with ThreadPoolExecutor(8, "pins") as pool:
        return list(pool.map(resolve, pins.movable(spec.model)[len(pins.listed(known)) :][: pins.PER_REPORT]))


def check(
    spec: WorkerSpec, folders: Folders, fetch: bool, memory_limit: int | None = None, known: Pins = ()
) -> Report:
    """Returns the report that a worker would give, or raises the Failure that it would exit with.

    Unless `fetch` is set, only the headers of a remote model are downloaded.
    """
    found = _next_pins(spec, known)
    config = WorkerConfig.resolve(spec, None, (*known, *found))
    if config.model.lora_folder:
        lora_folder.list_loras(config.model.lora_folder, folders)
    with tempfile.TemporaryDirectory() as scratch:
        if fetch:
            files = fetcher.fetch(config.model, folders, lambda _: None, config.link_commits)
        else:
            files = fetcher.fetch_headers(config.model, folders, Path(scratch) / "model", config.link_commits)
            files = replace(files, loras=fetcher.sample_loras(config.model.loras, folders, Path(scratch)))
        commits = {"pins": found or None, "links": files.link_commits or None}
        return plan(config, files, memory_limit).model_copy(update=commits)


def plan(config: WorkerConfig, files: ModelFiles, memory_limit: int | None = None) -> Report:
    # torch and diffusers take seconds to import, so a missing model is reported before that.
    prepare_libraries(optional_packages(files.folders, config.quantization))
    from diffusion_worker.pipelines.pipeline_info import inspect_pipeline
    from diffusion_worker.planner import dry_run, limits
    from diffusion_worker.planner.pod_needs import pod_needs

    info = inspect_pipeline(files, config.model)
    plans = limits.plans_without_device(info, config, memory_limit)
    memory_plan = limits.plan_to_check(plans, memory_limit)
    fallbacks = limits.check_limits(memory_plan, memory_limit)
    dry_run.check(info, config)
    return Report(
        stage=Stage.PLANNING,
        platform=config.accelerator.type,
        revision=files.revision,
        fallback_reasons=fallbacks,
        sampling=info.sampling.summary,
        makes_videos=info.adapter.may_make_videos,
        needs=pod_needs(plans, files),
        **memory_plan.report_fields(),
    )
