"""Decides whether compiling pays, for a worker whose spec leaves that open."""

from dataclasses import replace
from typing import NamedTuple

from diffusion_worker.planner import residency
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.residency import Timings

_COMPILED_SHARE = 0.73  # Of a block's time. On an H100, a step of FLUX.1 went from 60.7 to 44.1 ms.
_LEAST_SAVING = 0.1  # Of a step's time.


class Choice(NamedTuple):
    """Whether to compile, and a clause that says why."""

    compiles: bool
    why: str


def choose(plan: MemoryPlan, timings: Timings | None) -> Choice:
    """For the plan that the worker serves, and the times that it has measured."""
    config = plan.config
    if config.parallel.tensor_parallel_size > 1 and config.cache.backend in ("first_block", "cache_dit"):
        return Choice(False, f"tensor-parallel ranks could disagree on what {config.cache.backend} skips")
    dits = (component for component in plan.components if component.placement.role == "dit")
    moving = [dit for dit in dits if dit.backend.granularity == "block" and dit.offloaded_blocks]
    if not moving:
        return Choice(True, "a step copies no weights, so it waits for compute")
    if not timings or any(dit.placement.name not in timings.block_seconds for dit in moving):
        return Choice(False, "steps wait for blocks whose transfer has not been timed")
    # When every lane is busy, a block runs that many times for each copy.
    busy = replace(timings, link_rate=timings.link_rate * config.serving.max_concurrent_requests)
    now, compiled = (residency.expected_step_seconds(plan, busy.scaled(n)) for n in (1, _COMPILED_SHARE))
    saving = max(0, 1 - compiled / now) if now else 0  # Rounding can leave equal times a hair apart.
    pays = saving >= _LEAST_SAVING
    limit = "compute" if pays else "PCIe"
    return Choice(pays, f"steps wait for {limit}, and compiling should shorten them by {saving:.0%}")
