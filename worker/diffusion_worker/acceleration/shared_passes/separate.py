"""Why a step's guidance passes may have to run separately."""

from enum import StrEnum

from diffusion_worker.acceleration.step_cache import StepCache
from diffusion_worker.config import WorkerConfig


class Separate(StrEnum):
    """Why passes run separately, in the words of the status."""

    CACHE = "cache.backend: cache_dit keeps one state for all passes. first_block and mag_cache do not."
    UNMEASURED = (
        "With tensorParallelSize, contextParallelSize or useHsdp, a rank cannot recover from running out of "
        "memory. Set accelerator.memoryBudget or offload.mode: auto, so that the passes' memory is measured."
    )
    NO_ROOM = (
        "The largest request fits the device's memory, or accelerator.memoryBudget, only without sharing."
    )
    OUT_OF_MEMORY = "In the latest guided request, the device had no memory for the passes side by side."
    STATEFUL = (
        "The DiT or its inputs change within a step: it keeps state between calls, it draws random numbers, "
        "or the pipeline changes it between the passes."
    )
    UNFORESEEN = "In the latest guided request, the later passes could not be foretold from the step before."


class RunSeparately(Exception):
    """A shared step has failed. The request must run again, with `separately` set to the reason."""

    def __init__(self, reason: Separate) -> None:
        self.reason = reason


def reason_against(config: WorkerConfig, has_cache: bool) -> Separate | None:
    """Why the spec rules sharing out, if it does."""
    if has_cache and not StepCache.has_branches(config.cache):
        return Separate.CACHE
    runs_together = config.parallel.layout.splits_requests or config.parallel.sharded
    return Separate.UNMEASURED if runs_together and not config.measures_memory else None
