"""The placements that a worker may take. `offload.mode: auto` and `diffusionctl plan` both choose here."""

from collections.abc import Sequence

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.config import OffloadChoice, WorkerConfig
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.planner import planning
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.strategy import is_large_vae
from diffusion_worker.platforms.base import Platform


def candidates(
    info: PipelineInfo, config: WorkerConfig, platform: Platform | type[Platform]
) -> list[MemoryPlan]:
    """The plans that a worker with this config may follow, fastest first."""
    if not config.chooses_offload:
        return [planning.make_plan(info, config, config.offload_choices[0], platform)]
    return possible_plans(info, config, config.offload_choices, platform)


def possible_plans(
    info: PipelineInfo,
    config: WorkerConfig,
    choices: Sequence[OffloadChoice],
    platform: Platform | type[Platform],
) -> list[MemoryPlan]:
    """The plans of those choices that suit the model and the platform. Raises a Failure if none does."""
    movable = {component.role for component in info.components if platform.can_offload}
    found, reason = [], Reason.CONCURRENCY_NEEDS_STREAMING  # Only concurrency rules out "no offload".
    failure = Failure(reason, reason.meaning)
    if not any(map(is_large_vae, info.components)):
        choices = [choice for choice in choices if not choice.streams_vaes]
    for choice in (each for each in choices if movable.issuperset(each.components[:1])):
        try:
            found.append(planning.make_plan(info, config, choice, platform))
        except Failure as error:
            failure = error
    if not found:
        raise failure
    return found


def with_last_resort(plans: Sequence[MemoryPlan]) -> list[MemoryPlan]:
    """The plans, ending with the smallest. That one has the best chance if none fits as it is."""
    smallest = min(reversed(plans), key=lambda plan: plan.device_bytes)
    return [*plans] if smallest is plans[-1] else [*plans, smallest]
