"""Expected step time against device memory, for `diffusionctl plan --compute-seconds`."""

from typing import Self

from diffusion_api.record import Record
from diffusion_worker.offload.backends.allgather import AllGatherBackend
from diffusion_worker.offload.bundles import SLOTS
from diffusion_worker.planner import residency
from diffusion_worker.planner.estimate import ComponentEstimate
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.residency import Timings

_POINTS = 7


class StepTime(Record):
    """The simulated time of a step's calls of a DiT, for one choice of resident blocks and slots."""

    device_bytes: int
    resident_blocks: int  # Of all DiTs together.
    slots: int
    step_seconds: float

    @classmethod
    def of(cls, plan: MemoryPlan, timings: Timings, trips: int) -> Self:
        return cls(
            device_bytes=plan.device_bytes,
            resident_blocks=sum(len(dit.placement.resident) for dit in residency.streamed_dits(plan)),
            slots=plan.slots,
            step_seconds=trips * residency.expected_step_seconds(plan, timings),
        )


class StepTimes(Record):
    """The spec's own step time, and those that memory budgets of several sizes would give."""

    planned: StepTime
    with_budget: list[StepTime]


def step_times(
    plan: MemoryPlan, link_rate: int, compute_seconds: float, passes: int = 1, trips: int = 1
) -> StepTimes | None:
    """For a step of `passes` calls, which copy each streamed block `trips` times in all.

    `compute_seconds` is for one call on one rank. Context-parallel ranks share it, and their exchanges with
    each other count as free. None if no DiT goes through the ring or is gathered.
    """
    compute_seconds /= plan.config.parallel.layout.context
    if gathered := [
        c for c in plan.components if c.backend is AllGatherBackend and c.placement.role == "dit"
    ]:
        trip = max(_gathered_seconds(dit, link_rate, passes // trips * compute_seconds) for dit in gathered)
        planned = StepTime(
            device_bytes=plan.device_bytes, resident_blocks=0, slots=SLOTS, step_seconds=trips * trip
        )
        return StepTimes(planned=planned, with_budget=[])
    if not residency.streamed_dits(plan):
        return None
    timings = Timings.uniform(plan, link_rate, compute_seconds).for_passes(passes // trips)
    options = (StepTime.of(option, timings, trips) for option in residency.trade_offs(plan, timings, _POINTS))
    return StepTimes(planned=StepTime.of(plan, timings, trips), with_budget=list(dict.fromkeys(options)))


def _gathered_seconds(dit: ComponentEstimate, link_rate: int, compute_seconds: float) -> float:
    """One block computes while a rank copies its share of a later one."""
    copies = (block.weight_bytes / dit.shards / link_rate for block in dit.blocks)
    return sum(max(copying, compute_seconds / len(dit.blocks)) for copying in copies)
