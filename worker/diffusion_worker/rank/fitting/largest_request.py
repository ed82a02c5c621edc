"""Runs the most demanding request that the spec allows, so that its memory can be measured."""

import logging
import math
from contextlib import suppress

from diffusion_api.spec import Serving
from diffusion_worker.media.values import RequestSize, Size
from diffusion_worker.pipelines.trials import Shape
from diffusion_worker.rank.runner import PipelineRunner
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.capabilities import PipelineCapabilities, Task
from diffusion_worker.requests.defaults import defaults_for, guides
from diffusion_worker.requests.params import RequestParams

log = logging.getLogger(__name__)
_STEPS = (2, 4, 16)  # More steps are tried only until every DiT of the task has run.


def run_largest_request(
    runner: PipelineRunner, capabilities: PipelineCapabilities, serving: Serving, open_limits: frozenset[str]
) -> RequestSize:
    """Run each task at `serving.limits`. Where a limit is not set, use what a request gets by default."""
    limits = serving.limits
    defaults = defaults_for(serving, capabilities, next(iter(capabilities.tasks.values())))
    passed = {name: each.value for name, each in defaults.items() if each.must_be_passed}
    size = passed.get("size", capabilities.default_size)
    if "max_pixels" not in open_limits:
        size = capabilities.only_size or _size_for(limits.max_pixels, capabilities)
    elif size and defaults["size"].source == "model":  # The table of known models never lowers a limit.
        size = max(size, capabilities.default_size or size, key=math.prod)
    usual = passed.get("num_frames", limits.max_frames if capabilities.chooses_length else None)
    frames = limits.max_frames if "max_frames" not in open_limits else usual
    frames = frames and min(frames, capabilities.most_frames or frames)
    frames = frames and frames - (frames - 1) % capabilities.frame_step
    images = limits.max_images if "max_images" not in open_limits and not capabilities.video else 1
    first, *others = capabilities.tasks

    def run(task: Task) -> tuple[int, Size]:
        """Returns how many images or frames were made, and their size."""
        # A second pass doubles a trial's time, so the other tasks get one only if requests usually do.
        is_due = task == first or guides(defaults)
        if is_due and runner.sharing.is_on and "true_cfg_scale" in capabilities.tasks[task]:
            with suppress(RequestError, ValueError, TypeError):  # A request for that would be refused too.
                return run_with(task, true_cfg=True)
        if task != first and _has_equal_steps(runner, capabilities):
            with suppress(RequestError, ValueError, IndexError, ZeroDivisionError):  # It may need more steps.
                return run_with(task, true_cfg=False, counts=(1,))
        return run_with(task, true_cfg=False)

    def run_with(task: Task, true_cfg: bool, counts: tuple[int, ...] = _STEPS) -> tuple[int, Size]:
        for steps in counts:
            shape = Shape(size, frames, steps)
            arguments = runner.caller.demanding_arguments(task, serving, shape, images, true_cfg)
            params = RequestParams(task, arguments, seed=0, loras=runner.largest_loras)
            try:
                count, height, width = runner.run_unchecked(params).shape[:3]
            finally:
                runner.forget_trial()
            if runner.dits_run >= runner.caller.dits_for(task):
                break
        return count, Size(width, height)

    count, made = run(first)
    size = size or made
    for task in others:
        try:
            run(task)
        except (RequestError, ValueError) as refusal:  # A request for it would be refused in the same way.
            log.warning(
                "The task %s was not measured: the pipeline refuses it at %s. %s", task, size, refusal
            )
    pixels = limits.max_pixels if "max_pixels" not in open_limits else math.prod(size)
    return RequestSize(pixels, count if capabilities.video else 1, images)


def _has_equal_steps(runner: PipelineRunner, capabilities: PipelineCapabilities) -> bool:
    """Whether a second step takes no more than the first, but for a few latents that the margin covers."""
    may_share = runner.sharing.is_on and not capabilities.ignores_guidance
    return len(runner.dits) == 1 and not (may_share or runner.cache or capabilities.video)


def _size_for(pixels: int, capabilities: PipelineCapabilities) -> Size:
    """A size that is about square, and has at least this many pixels."""
    step, longest = capabilities.size_step, capabilities.largest_side or pixels
    width = min(longest, step * math.ceil(math.sqrt(pixels) / step))
    return Size(width, min(longest, step * math.ceil(pixels / width / step)))
