"""Runs a measurement on several real rank processes."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from diffusion_api.rank_layout import RankLayout
from diffusion_api.spec import Accelerator
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.supervisor.rank_process import collective_variables

Measurement = Callable[[Platform, ParallelState], dict[str, Any]]


def on_ranks(accelerator: Accelerator, layout: RankLayout, measure: Measurement) -> dict[str, Any]:
    """Rank 0's figures, while every rank measures."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (accelerator, layout, measure, Path(folder)), layout.ranks)  # type: ignore[attr-defined, no-untyped-call]
        return dict(json.loads((Path(folder) / "figures").read_text()))


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    return float((output - expected).abs().max() / expected.abs().max())


def _rank(
    index: int, accelerator: Accelerator, layout: RankLayout, measure: Measurement, folder: Path
) -> None:
    os.environ.update(collective_variables(layout), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // layout.ranks))
    platform = open_platform(accelerator, index)
    figures = measure(platform, ParallelState.join(index, layout, str(folder / "meeting"), platform))
    if index == 0:
        (folder / "figures").write_text(json.dumps(figures))
    torch.distributed.destroy_process_group()
