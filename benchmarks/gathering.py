"""Compares AllGather with rank-local streaming, on real rank processes."""

import json
import os
import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import Shape, build, inputs, offloaded
from benchmarks.streaming import in_turns
from diffusion_api.rank_layout import RankLayout
from diffusion_api.spec import Accelerator
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.registry import open_platform


def measure(accelerator: Accelerator, ranks: int, shape: Shape, steps: int) -> dict[str, Any]:
    """Rank 0's figures, while every rank runs steps."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (accelerator, ranks, shape, steps, Path(folder)), ranks)  # type: ignore[attr-defined, no-untyped-call]
        return dict(json.loads((Path(folder) / "figures").read_text()))


def _rank(index: int, accelerator: Accelerator, ranks: int, shape: Shape, steps: int, folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    platform = open_platform(accelerator, index)
    parallel_state, model = (
        ParallelState.join(index, RankLayout(data=ranks), str(folder / "meeting"), platform),
        build(shape),
    )
    given = inputs(shape, shape.image_tokens[0], platform.device)
    seconds, copied, outputs = {}, {}, {}
    for mode in ("streamed", "gathered"):
        dit, manager = offloaded(model, platform, mode, parallel_state=parallel_state)
        with closing(manager), torch.no_grad():
            outputs[mode] = dit(**given).sample.float()
            before = manager.stats["dit"].streamed
            seconds[mode] = statistics.median(in_turns([partial(dit, **given)], platform, 1, steps + 1)[0])
            copied[mode] = manager.stats["dit"].streamed - before
    figures = {
        "ranks": ranks,
        "backend": platform.collective_backend,
        "rankLocalSeconds": seconds["streamed"],
        "allgatherSeconds": seconds["gathered"],
        "bytesOverRankLocal": copied["gathered"] / copied["streamed"],
        "relativeError": float(
            (outputs["gathered"] - outputs["streamed"]).abs().max() / outputs["streamed"].abs().max()
        ),
    }
    if index == 0:
        (folder / "figures").write_text(json.dumps(figures))
    torch.distributed.destroy_process_group()
