"""Starts a pipeline as one transaction: survey, arrange, load, enable, warm up."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from diffusion_api.policy import resolve
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import ComponentReport, Finding, Report, Stage
from diffusion_api.spec import WorkerSpec
from diffusion_worker.offload.division import divide, size_of
from diffusion_worker.offload.engine import Engine
from diffusion_worker.offload.placement import Placement, arrange
from diffusion_worker.platforms.base import Platform
from diffusion_worker.runtime import adapt
from diffusion_worker.runtime.messages import Abilities
from diffusion_worker.runtime.runner import Runner
from diffusion_worker.weights import loading
from diffusion_worker.weights.checkpoint import FileWatch
from diffusion_worker.weights.plan import dtype_name
from diffusion_worker.weights.sources import Sources
from diffusion_worker.weights.survey import Component, Survey, survey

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
        adapt.check_attention(self._spec.attention_backend, self._platform)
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

    def _fall_back(self, failures: list[Failure]) -> None:
        for failure in failures:
            if self._spec.fallback_policy == "Fail":
                raise Failure(failure.reason, f"{failure.message} fallbackPolicy is Fail.", failure.component)
            log.warning("Falling back: %s", failure)
        self._update(fallback_reasons=[*self._report.fallback_reasons, *map(Finding.of, failures)])

    def _plan(self, sources: Sources) -> tuple[Survey, tuple[Placement, ...]]:
        found = survey(sources.root, self._spec.model)
        arrangement = arrange(found, self._spec, self._platform.can_offload)
        by_name = {component.name: component for component in found.components}
        pairs = [(by_name[placement.name], placement) for placement in arrangement.placements]
        moving = [(component, placement) for component, placement in pairs if placement.mode != "device"]
        self._update(
            pipeline=found.pipeline.__name__,
            backend=arrangement.backend,
            components=[_planned_report(*pair) for pair in pairs],
            host_bytes=sum(_host_bytes(*pair, self._policy.pin_memory) for pair in moving),
        )
        unplanned = [component.plan for component, _ in moving if isinstance(component.plan, Failure)]
        for failure in unplanned:
            if failure.reason is Reason.SHAPE_MISMATCH:  # No loader mends this: spare the attempt.
                raise failure
        self._fall_back([*arrangement.fallbacks, *unplanned, *self._host_store(bool(moving))])
        return found, arrangement.placements

    def _host_store(self, offloading: bool) -> list[Failure]:
        mode = self._spec.legacy_offload.host_weight_runtime_mode
        failure = Failure(
            Reason.HOST_STORE_UNAVAILABLE, f"hostWeightRuntimeMode is {mode}, and there is no store."
        )
        if offloading and mode == "required":
            raise failure
        return [failure] if offloading and mode == "preferred" else []

    def _attempt(
        self, found: Survey, placements: tuple[Placement, ...], planned: set[str], sources: Sources
    ) -> None:
        earlier = self._report.fallback_reasons
        try:
            with ExitStack() as undo:
                self._enable(found, placements, planned, sources, undo)
                self._update(stage=Stage.WARMING_UP)
                with _failing_as(Reason.WARMUP_FAILED):
                    self.abilities = self.runner.warm_up()
                self._undo = undo.pop_all()
        except Exception as error:
            self._engine, self._report = None, self._report.model_copy(update={"fallback_reasons": earlier})
            vars(self).pop("runner", None)
            raise _first_failure(error) from error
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


def _planned_report(component: Component, placement: Placement) -> ComponentReport:
    planned = placement.mode != "device" and not isinstance(component.plan, Failure)
    return ComponentReport(
        name=component.name,
        role=component.role,
        dtype=dtype_name(component.dtype),
        placement=placement.mode,
        backing="checkpoint_mmap" if planned else "ordinary_loader",
        blocks=len(placement.blocks),
        resident_blocks=len(placement.resident),
    )


def _host_bytes(component: Component, placement: Placement, pinned: bool) -> int:
    """The memory that cannot be reclaimed: pinned weights, or ones that were changed while loading."""
    if not pinned and not isinstance(component.plan, Failure):
        return 0
    moving = divide(component.skeleton, placement).moving
    return sum(size_of(group) for path, group in moving.items() if path not in placement.resident)


@contextmanager
def _failing_as(reason: Reason) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise _first_failure(error, reason) from error


def _first_failure(error: BaseException, reason: Reason = Reason.BACKEND_FAILED) -> Failure:
    """A clean-up step that fails too must not hide the failure that it was cleaning up after."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, Failure):
            return Failure(link.reason, link.message, link.component)
        if isinstance(link, torch.OutOfMemoryError):
            return Failure(Reason.DEVICE_OUT_OF_MEMORY, describe(link))
        link = link.__context__
    return Failure(reason, describe(error))
