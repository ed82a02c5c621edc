"""Expected step time against device memory, for `diffusionctl plan --compute-seconds`."""

from typing import Self

from diffusion_api.record import Record
from diffusion_worker.planner import residency
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.residency import Timings

_POINTS = 7


class StepTime(Record):
    """The simulated time of one call of a DiT, for one choice of resident blocks and slots."""

    device_bytes: int
    resident_blocks: int  # Of all DiTs together.
    slots: int
    step_seconds: float

    @classmethod
    def of(cls, plan: MemoryPlan, timings: Timings) -> Self:
        return cls(
            device_bytes=plan.device_bytes,
            resident_blocks=sum(len(dit.placement.resident) for dit in residency.streamed_dits(plan)),
            slots=plan.slots,
            step_seconds=residency.expected_step_seconds(plan, timings),
        )


class StepTimes(Record):
    """The spec's own step time, and those that memory budgets of several sizes would give."""

    planned: StepTime
    with_budget: list[StepTime]


def step_times(plan: MemoryPlan, link_rate: int, compute_seconds: float) -> StepTimes | None:
    """None if no DiT goes through the ring, which is all that the simulator knows."""
    if not residency.streamed_dits(plan):
        return None
    timings = Timings.uniform(plan, link_rate, compute_seconds)
    options = (StepTime.of(option, timings) for option in residency.trade_offs(plan, timings, _POINTS))
    return StepTimes(planned=StepTime.of(plan, timings), with_budget=list(dict.fromkeys(options)))
