"""Compares a Wan step on one rank with the same step on two, which split its tokens and gather its blocks."""

import statistics
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.common import Figures
from benchmarks.models import Shape, build, inputs, offloaded
from benchmarks.ranks import on_ranks, relative_error
from benchmarks.streaming import in_turns
from diffusion_api.rank_layout import RankLayout
from diffusion_api.spec import Accelerator
from diffusion_worker.acceleration.context_parallel import TokenSplit
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.base import Platform

RANKS = 2
SPEED = "speed on two ranks / one (target: at least 1.8)"
ERROR = "largest difference / largest value"


@dataclass(frozen=True)
class Video:
    """A Wan-shaped DiT, and the frames, height and width of its latents. A token is 2x2 of those."""

    heads: int
    blocks: int
    dtype: torch.dtype
    latents: tuple[int, int, int]
    text_tokens: int
    rounding: float  # The most that `ERROR` may be.


WAN_14B_720P = Video(40, 40, torch.bfloat16, (21, 90, 160), 512, 0.05)  # 81 frames, or 75,600 tokens.
LINK_BOUND = Video(3, 40, torch.float32, (3, 10, 10), 8, 1e-4)  # Two ranks cannot split 75 tokens evenly.
REHEARSAL = Video(1, 4, torch.float32, (3, 6, 6), 8, 1e-4)


def measure(accelerator: Accelerator, video: Video, steps: int) -> Figures:
    return on_ranks(accelerator, RankLayout(context=RANKS), partial(_compare, video, steps))


def _compare(video: Video, steps: int, platform: Platform, ranks: ParallelState) -> Figures:
    shape = Shape("wan", video.heads, video.blocks, video.dtype, (64,), video.text_tokens)
    model, given = build(shape, copied=False), inputs(shape, 64, platform.device)
    latents = torch.rand(1, 16, *video.latents, generator=torch.Generator().manual_seed(0))
    given["hidden_states"] = latents.to(platform.device, video.dtype)

    def timed(mode: str, state: ParallelState) -> tuple[torch.Tensor, float, int]:
        outputs: list[Any] = []
        with ExitStack() as undo:

            def split(dit: Any) -> None:
                TokenSplit({"dit": dit}, state, platform.device, undo)

            dit, manager = offloaded(model, platform, mode, parallel_state=state, prepare=split)
            undo.enter_context(closing(manager))
            (seconds,) = in_turns([lambda: outputs.append(dit(**given).sample)], platform, 1, steps + 1)
            return outputs[0].float(), statistics.median(seconds), manager.stats["dit"].streamed

    output, seconds, copied = timed("gathered", ranks)
    if ranks.rank:
        ranks.barrier()
        return {}
    expected, seconds_alone, copied_alone = timed("streamed", ParallelState())
    ranks.barrier()
    return {
        "step on one rank, s": seconds_alone,
        "step on two ranks, s": seconds,
        SPEED: seconds_alone / seconds,
        "bytes that one of two ranks copies / one alone": copied / copied_alone,
        ERROR: relative_error(output, expected),
    }
