"""Starts a pipeline as one transaction: survey, arrange, load, enable, warm up."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from diffusion_api.policy import resolve
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Report, Stage
from diffusion_api.spec import WorkerSpec
from diffusion_worker.offload.engine import Engine
from diffusion_worker.offload.placement import Placement
from diffusion_worker.offload.undo import transaction
from diffusion_worker.platforms.base import Platform
from diffusion_worker.runtime import adapt, planning
from diffusion_worker.runtime.messages import Abilities
from diffusion_worker.runtime.runner import Runner
from diffusion_worker.weights import loading
from diffusion_worker.weights.checkpoint import FileWatch
from diffusion_worker.weights.sources import Sources
from diffusion_worker.weights.survey import Survey, survey

log = logging.getLogger(__name__)
# Failures of the attempt itself. The others are the spec's or the checkpoint's, and would recur.
_RETRIED = (Reason.BACKEND_FAILED, Reason.WARMUP_FAILED, Reason.DEVICE_OUT_OF_MEMORY, Reason.LOAD_FAILED)


class Session:
    """A pipeline on one device. `start` either ends warm, or raises a Failure with everything undone."""

    runner: Runner
    abilities: Abilities

    def __init__(
        self, spec: WorkerSpec, platform: Platform, tell: Callable[[Report], None] = lambda _: None
    ) -> None:
        self._spec, self._platform, self._tell, self._policy = spec, platform, tell, resolve(spec)
        self._report = Report(
            stage=Stage.STARTING, platform=platform.name, device=platform.device_name, fallback_reasons=[]
        )
        self._engine: Engine | None = None
        self._undo = ExitStack()

    def start(self, sources: Sources) -> None:
        self._update(stage=Stage.PLANNING, revision=sources.revision)
        adapt.check_attention(self._spec.attention_backend, type(self._platform))
        found, placements = self._plan(sources)
        planned = {c.name for c in self._report.components if c.backing == "checkpoint_mmap"}
        try:
            return self._attempt(found, placements, planned, sources)
        except Failure as failure:
            if not planned or failure.reason not in _RETRIED:
                raise
            log.exception("Starting from the plan failed")
            first = str(failure)
        # Only out here is the failed attempt, which the traceback held, free to go.
        found = replace(
            found, components=tuple(replace(c, skeleton=torch.nn.Module()) for c in found.components)
        )
        gc.collect()
        self._platform.release_cached()
        self._fall_back([Failure(Reason.FRESH_MODEL_RETRY, f"The first start failed with {first}")])
        ordinary = [c.model_copy(update={"backing": "ordinary_loader"}) for c in self._report.components]
        self._update(components=ordinary)
        return self._attempt(found, placements, set(), sources)

    def close(self) -> None:
        self._undo.close()

    def report(self) -> Report:
        if not (engine := self._engine):
            return self._report
        components = []
        for component in self._report.components:
            usage = engine.usage[component.name]
            measured = {
                "weight_bytes": usage.weight,
                "non_block_bytes": usage.non_block,
                "resident_bytes": usage.resident,
                "device_bytes": usage.non_block + usage.resident + usage.most_visiting,
                "pinned_bytes": usage.pinned,
                "streamed_bytes": usage.streamed,
            }
            components.append(component.model_copy(update=measured))
        ring = {"ring_bytes": engine.ring_bytes, "prefetch_misses": engine.ring.misses if engine.ring else 0}
        return self._report.model_copy(update={"components": components} | ring)

    def _update(self, **changes: Any) -> None:
        self._report = self._report.model_copy(update=changes)
        self._tell(self.report())

    def _fall_back(self, failures: Sequence[Failure]) -> None:
        findings = planning.tolerate(failures, self._spec)
        for failure in failures:
            log.warning("Falling back: %s", failure)
        self._update(fallback_reasons=[*self._report.fallback_reasons, *findings])

    def _plan(self, sources: Sources) -> tuple[Survey, tuple[Placement, ...]]:
        found = survey(sources.root, self._spec.model)
        forecast = planning.forecast(found, self._spec, self._platform.can_offload)
        self._update(**forecast.report_fields())
        self._fall_back(forecast.fallbacks)
        return found, forecast.placements

    def _attempt(
        self, found: Survey, placements: tuple[Placement, ...], planned: set[str], sources: Sources
    ) -> None:
        earlier = self._report.fallback_reasons
        try:
            with transaction() as undo:
                self._enable(found, placements, planned, sources, undo)
                self._update(stage=Stage.WARMING_UP)
                with _failing_as(Reason.WARMUP_FAILED):
                    self.abilities = self.runner.warm_up()
                self._undo = undo
        except Failure:
            self._engine, self._report = None, self._report.model_copy(update={"fallback_reasons": earlier})
            vars(self).pop("runner", None)
            raise
        self._report = self._report.model_copy(update={"stage": Stage.SERVING})

    def _enable(
        self,
        found: Survey,
        placements: tuple[Placement, ...],
        planned: set[str],
        sources: Sources,
        undo: ExitStack,
    ) -> None:
        models: dict[str, Any] = {}
        with _failing_as(Reason.LOAD_FAILED):
            for done, c in enumerate(found.components):
                self._update(stage=Stage.LOADING, percent=100 * done // (len(found.components) + 1))
                usable = c.plan if c.name in planned and not isinstance(c.plan, Failure) else None
                models[c.name] = (
                    loading.ordinarily(c) if usable is None else loading.from_plan(c.skeleton, usable)
                )
            pipeline = loading.assemble(found, models)
            dits = {c.name: models[c.name] for c in found.components if c.role == "dit"}
            adapt.set_attention(self._spec.attention_backend, dits)
            adapt.load_loras(pipeline, sources.loras)
        with _failing_as(Reason.BACKEND_FAILED):
            legacy, distributed = self._spec.legacy_offload, self._policy.strategy == "distributed_layer_wise"
            cap = int(legacy.dlo_host_registration_limit_gib * 2**30) if distributed else 0
            engine = Engine(models, placements, self._platform, self._policy.pin_memory, cap or None)
            undo.callback(engine.close)
            mapped = [c for c in found.components if engine.reads_source(c.name)]
            watch = FileWatch([path for component in mapped for path in component.checkpoint.paths])
            undo.callback(watch.close)
            adapt.bridge_dtypes(models, found.components, undo)
            self.runner = Runner(pipeline, list(dits.values()), engine, self._platform, watch, undo)
        self._engine, self._report = engine, self._report.model_copy(update={"percent": None})
        self._fall_back(engine.fallbacks)


@contextmanager
def _failing_as(reason: Reason) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        named = Reason.DEVICE_OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError) else reason
        raise Failure(named, describe(error)) from error
