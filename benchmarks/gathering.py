"""Compares AllGather with rank-local streaming, on real rank processes."""

import statistics
from contextlib import closing
from functools import partial
from typing import Any

import torch

from benchmarks.models import Shape, build, inputs, offloaded
from benchmarks.ranks import on_ranks, relative_error
from benchmarks.streaming import in_turns
from diffusion_api.rank_layout import RankLayout
from diffusion_api.spec import Accelerator
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.base import Platform


def measure(accelerator: Accelerator, ranks: int, shape: Shape, steps: int) -> dict[str, Any]:
    return on_ranks(accelerator, RankLayout(data=ranks), partial(_compare, shape, steps))


def _compare(shape: Shape, steps: int, platform: Platform, parallel_state: ParallelState) -> dict[str, Any]:
    model, given = build(shape), inputs(shape, shape.image_tokens[0], platform.device)
    seconds, copied, outputs = {}, {}, {}
    for mode in ("streamed", "gathered"):
        dit, manager = offloaded(model, platform, mode, parallel_state=parallel_state)
        with closing(manager), torch.no_grad():
            outputs[mode] = dit(**given).sample.float()
            before = manager.stats["dit"].streamed
            seconds[mode] = statistics.median(in_turns([partial(dit, **given)], platform, 1, steps + 1)[0])
            copied[mode] = manager.stats["dit"].streamed - before
    return {
        "ranks": parallel_state.world_size,
        "backend": platform.collective_backend,
        "rankLocalSeconds": seconds["streamed"],
        "allgatherSeconds": seconds["gathered"],
        "bytesOverRankLocal": copied["gathered"] / copied["streamed"],
        "relativeError": relative_error(outputs["gathered"], outputs["streamed"]),
    }
