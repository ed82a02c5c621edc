"""What a worker will do with a model, foreseen from configs and headers. It needs no device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diffusion_api.policy import resolve
from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import ComponentReport, Finding
from diffusion_api.spec import WorkerSpec
from diffusion_worker.offload.division import divide, size_of
from diffusion_worker.offload.placement import Placement, arrange
from diffusion_worker.offload.ring import SLOTS, ring_bytes
from diffusion_worker.weights.parcel import aligned
from diffusion_worker.weights.plan import dtype_name
from diffusion_worker.weights.survey import Component, Survey


@dataclass(frozen=True)
class Forecast:
    pipeline: str
    backend: str
    placements: tuple[Placement, ...]
    components: list[ComponentReport]
    ring_bytes: int
    host_bytes: int  # What cannot be reclaimed: weights that are pinned or cast, and /dev/shm.
    fallbacks: list[Failure]

    def report_fields(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("pipeline", "backend", "components", "ring_bytes", "host_bytes")
        }


def forecast(found: Survey, spec: WorkerSpec, can_offload: bool) -> Forecast:
    """Raises a Failure for what no loader will mend."""
    for component in found.components:
        if isinstance(component.plan, Failure) and _is_hopeless(component, component.plan):
            raise component.plan
    arrangement, pinned = arrange(found, spec, can_offload), resolve(spec).pin_memory
    by_name = {component.name: component for component in found.components}
    reports, slots, unplanned, host_bytes = [], [], [], 0
    for placement in arrangement.placements:
        component = by_name[placement.name]
        report, blocks = _size_up(component, placement, pinned)
        reports.append(report)
        slots += blocks
        if placement.mode != "device" and isinstance(component.plan, Failure):
            unplanned.append(component.plan)
            host_bytes += report.weight_bytes - report.non_block_bytes - report.resident_bytes
        else:
            host_bytes += report.pinned_bytes
    offloading = any(placement.mode != "device" for placement in arrangement.placements)
    return Forecast(
        pipeline=found.pipeline.__name__,
        backend=arrangement.backend,
        placements=arrangement.placements,
        components=reports,
        ring_bytes=ring_bytes(slots),
        host_bytes=host_bytes + spec.parallel.shared_bytes,
        fallbacks=[*arrangement.fallbacks, *unplanned, *(_host_store(spec) if offloading else ())],
    )


def tolerate(failures: Sequence[Failure], spec: WorkerSpec) -> list[Finding]:
    """The fallbacks as a report has them, if the spec allows any."""
    if failures and spec.fallback_policy == "Fail":
        first = failures[0]
        raise Failure(first.reason, f"{first.message} fallbackPolicy is Fail.", first.component)
    return [Finding.of(failure) for failure in failures]


def _is_hopeless(component: Component, failure: Failure) -> bool:
    """transformers lets a class name tensors that it does without, and only its loader knows them all."""
    dispensable = getattr(component.skeleton, "_keys_to_ignore_on_load_missing", None)
    return failure.reason is Reason.SHAPE_MISMATCH or (
        failure.reason is Reason.MISSING_BINDING and not dispensable
    )


def _size_up(component: Component, placement: Placement, pinned: bool) -> tuple[ComponentReport, list[int]]:
    """A component's report as it will be, and the room that each of its streamed blocks needs."""
    division = divide(component.skeleton, placement)
    moving = [group for path, group in division.moving.items() if path not in placement.resident]
    sizes = sorted(map(size_of, moving), reverse=True)
    rooms = [sum(aligned(size_of([places])) for places in group) for group in moving]
    fixed, blocks = size_of(division.fixed), sum(map(size_of, division.moving.values()))
    streamed = placement.mode == "streamed"
    planned = placement.mode != "device" and not isinstance(component.plan, Failure)
    report = ComponentReport(
        name=component.name,
        role=component.role,
        dtype=dtype_name(component.dtype),
        placement=placement.mode,
        backing="checkpoint_mmap" if planned else "ordinary_loader",
        blocks=len(placement.blocks),
        resident_blocks=len(placement.resident),
        weight_bytes=fixed + blocks,
        non_block_bytes=fixed,
        resident_bytes=blocks - sum(sizes),
        device_bytes=fixed + blocks - (sum(sizes[SLOTS:]) if streamed else 0),
        pinned_bytes=sum(rooms) if pinned else 0,
    )
    return report, rooms if streamed else []


def _host_store(spec: WorkerSpec) -> list[Failure]:
    mode = spec.legacy_offload.host_weight_runtime_mode
    failure = Failure(
        Reason.HOST_STORE_UNAVAILABLE, f"hostWeightRuntimeMode is {mode}, and there is no store."
    )
    if mode == "required":
        raise failure
    return [failure] if mode == "preferred" else []
